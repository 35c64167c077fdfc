"""Head detection by dataflow analysis of a model's source.

All layers have the same width, so the width heuristic cannot identify the heads.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from benchmarks.routes.score import score_routes
from mimuon.adapters.torch import MiMuon

from .test_routes import get_head_names


class BaseModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))


class ModuleListModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.depth = 3
        self.parts = nn.ModuleList(nn.Linear(8, 8) for _ in range(self.depth))


class ReverseOrder(BaseModel):
    def forward(self, x):
        return self.a(self.b(self.c(x).relu()))


class ParallelBranches(BaseModel):
    def forward(self, x):
        outputs = []
        for layer in (self.a, self.b):
            outputs.append(layer(x))
        return outputs, self.c(x.view(outputs[0].size(0), outputs[1].shape[1]))


class SummedBranches(BaseModel):
    def forward(self, x):
        outputs = {}
        outputs["b"], outputs["c"] = self.b(x), self.c(x)
        return self.a(sum(outputs.values()))


class TupleUnpacking(BaseModel):
    def compute_pair(self, x):
        return self.a(x), self.b(x)

    def forward(self, x):
        output, hidden = self.compute_pair(x)
        return output, self.c(hidden)


class AttributeAssignment(BaseModel):
    def forward(self, x):
        self.code = self.c(x)
        return self.a(self.code), self.b(x)


class Recurrent(BaseModel):
    def forward(self, x):
        for row in x:
            output, x = self.a(x), self.b(x + row)
        return output, self.c(x)


class Inherited(ReverseOrder):
    def forward(self, x):
        return super().forward(x) + 1


class Checkpointed(BaseModel):
    def forward(self, x):
        def apply_inner(y):
            return self.b(self.c(y))

        return checkpoint(
            self.a, checkpoint(apply_inner, x, use_reentrant=False), use_reentrant=False
        )


class EvalOnlyBranch(BaseModel):
    def forward(self, x):
        output = self.a(self.b(self.c(x)))
        if self.training:
            return output
        return self.c(output)


class PropertyAccess(BaseModel):
    @property
    def parts(self):
        return {"first": self.c, "second": self.a}

    def apply_in_order(self, x, first, second):
        return second(first(x))

    def forward(self, x):
        return self.apply_in_order(x, **self.parts), self.b(x)


class Indexed(ModuleListModel):
    def forward(self, x):
        for i in range(self.depth - 1):
            x = self.parts[i + 1](x)
        return self.parts[0](x)


class Sliced(ModuleListModel):
    def forward(self, x):
        x = self.parts[-1](x)
        return [part(x) for part in self.parts[:-1]]


class Reversed(ModuleListModel):
    def forward(self, x):
        for i, part in enumerate(reversed(self.parts)):
            x = part(x).relu() if i < 2 else part(x)
        return x


class RawParameters(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = (nn.Parameter(torch.zeros(8, 8)) for _ in range(3))

    def forward(self, x):
        return functional.linear(x @ self.w3, self.w2) @ self.w1.T


MODELS = [
    ReverseOrder,
    ParallelBranches,
    SummedBranches,
    TupleUnpacking,
    AttributeAssignment,
    Recurrent,
    Inherited,
    Checkpointed,
]
MODELS += [EvalOnlyBranch, PropertyAccess, Indexed, Sliced, Reversed, RawParameters]


@pytest.mark.parametrize("model_class", MODELS)
def test_routes_match_traced_forward_pass(model_class):
    true_roles, wrong_rows = score_routes(model_class(), (torch.zeros(8, 8),))
    assert set(true_roles.values()) >= {"head"}
    assert wrong_rows == {}


def test_compile_wrappers_do_not_change_heads():
    model = ReverseOrder()
    model.b = torch.compile(model.b)
    assert get_head_names(torch.compile(model)) == "a"


def test_public_methods_are_analyzed_without_forward():
    class Agent(BaseModel):
        def select_action(self, x):
            return self.a(self.c(x))

        def compute_value(self, x):
            return self.b(self.c(x))

    model = Agent()
    model.a, model.b = nn.Linear(8, 3), nn.Linear(8, 2)
    assert get_head_names(model) == "a b"


def test_analysis_does_not_run_model_code():
    class SideEffectModel(BaseModel):
        @property
        def last(self):
            calls.append("property")
            return self.a

        def forward(self, x):
            calls.append("forward")
            self.callback()
            return self.last(self.b(self.c(x + torch.randn(8))))

    calls, model = [], SideEffectModel()
    model.callback = lambda: calls.append("callback")
    random_state = torch.get_rng_state()
    assert get_head_names(model) == "a"
    assert calls == []
    assert torch.equal(torch.get_rng_state(), random_state)


def test_analysis_terminates_on_recursion_and_huge_loops():
    class NonTerminating(BaseModel):
        def forward(self, x):
            for _ in reversed(range(10**30)):
                x = self.forward(self.c(x))
            for _ in range(1000):
                for _ in range(1000):
                    for _ in range(1000):
                        pass
            return self.a(self.b(x))

    assert get_head_names(NonTerminating()) == "a"


def test_nesting_beyond_max_call_depth_still_finds_one_head():
    model = ReverseOrder()
    for _ in range(150):
        model = nn.Sequential(nn.Linear(8, 8), model)
    assert len(get_head_names(model).split()) == 1  # falls back to the width heuristic


def test_model_without_source_uses_width_heuristic():
    namespace = {"BaseModel": BaseModel}
    exec(
        "class Model(BaseModel):\n def forward(self, x): return self.a(self.b(self.c(x)))",
        namespace,
    )
    rows = MiMuon(namespace["Model"](), 1).report().rows
    assert [row.reason for row in rows if row.reason != "vector"] == ["module?", "module?", "head?"]
