"""Direct edits of `param_groups`, and of a group's "params"."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from mimuon.adapters.torch import MiMuon

from .small_model import assert_bitwise_equal, get_routes_by_name


class SquareNet(nn.Module):
    """All weights have one shape, so a route can be matched only by identity."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(6, 6)
        self.first, self.second, self.third, self.head = (nn.Linear(6, 6, False) for _ in range(4))

    def forward(self, tokens):
        return self.head(self.third(self.second(self.first(self.table(tokens)))))


INITIAL_GROUPS = [["table", "first"], ["second", "head"]]
GROUP_LRS = [0.02, 0.04]
#: For each edit, the groups' members after it. None stands for a group that is removed.
EDITS = {
    "remove": [["first"], ["second", "head"]],
    "reorder": [["first", "table"], ["head", "second"]],
    "move": [["first"], ["table", "second", "head"]],
    "exchange": [["second", "head"], ["table", "first"]],
    "append": [["table", "first", "third"], ["second", "head"]],
    "replace": [["table", "first"], ["second", "third"]],
    "empty one group": [[], ["second", "head"]],
    "empty all groups": [[], []],
    "remove the first group": [None, ["second", "head"]],
    "remove the last group": [["table", "first"], None],
    "remove all groups": [None, None],
}


def get_weights(model, names):
    return [model.get_submodule(name).weight for name in names]


def make_model_and_optimizer():
    model = SquareNet()
    groups = [
        {"params": get_weights(model, names), "lr": lr}
        for names, lr in zip(INITIAL_GROUPS, GROUP_LRS)
    ]
    return model, MiMuon(groups, lr=0.02, model=model, tau=0)


def set_gradients(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for param in model.parameters():
        param.grad = torch.randn(param.shape, generator=generator)


def run_steps(model, optimizer, seeds):
    for seed in seeds:
        set_gradients(model, seed)
        optimizer.step()


def edit_groups(model, optimizer, members, *, in_place=True):
    for index, names in reversed(list(enumerate(members))):
        if names is None:
            del optimizer.param_groups[index]
        elif in_place:
            optimizer.param_groups[index]["params"][:] = get_weights(model, names)
        else:
            optimizer.param_groups[index]["params"] = get_weights(model, names)


def train_separately(members_per_step):
    """Return the expected model, from one optimizer per parameter, with no group edits."""
    model = SquareNet()
    optimizers = {
        name: MiMuon([layer.weight], lr=0.02, model=model, tau=0)
        for name, layer in model.named_children()
    }
    for seed, members in enumerate(members_per_step):
        set_gradients(model, seed)
        for names, lr in zip(members, GROUP_LRS):
            for name in names or ():
                optimizers[name].param_groups[0]["lr"] = lr
                optimizers[name].step()
    return model


def assert_models_close(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.filterwarnings("ignore:MiMuon has found no gradient")
@pytest.mark.parametrize(("step_count", "in_place"), [(0, False), (2, True)])
@pytest.mark.parametrize("edit", EDITS)
def test_edited_groups_preserve_route_of_each_param(edit, step_count, in_place):
    model, optimizer = make_model_and_optimizer()
    run_steps(model, optimizer, range(step_count))
    edit_groups(model, optimizer, EDITS[edit], in_place=in_place)
    run_steps(model, optimizer, range(step_count, 4))
    members_per_step = [INITIAL_GROUPS] * step_count + [EDITS[edit]] * (4 - step_count)
    assert_models_close(model, train_separately(members_per_step))
    all_routes = get_routes_by_name(MiMuon(model, lr=0.02))
    names = [f"{name}.weight" for names in EDITS[edit] for name in names or ()]
    assert get_routes_by_name(optimizer) == {name: all_routes[name] for name in names}


def resume_from_state_dict(model, optimizer, edit):
    new_model, new_optimizer = make_model_and_optimizer()
    edit_groups(new_model, new_optimizer, EDITS[edit])
    new_model.load_state_dict(model.state_dict())
    new_optimizer.load_state_dict(optimizer.state_dict())
    return new_model, new_optimizer


@pytest.mark.filterwarnings("ignore:MiMuon has found no gradient")
@pytest.mark.parametrize(
    "resume",
    [
        resume_from_state_dict,
        lambda model, optimizer, _: copy.deepcopy((model, optimizer)),
        lambda model, optimizer, _: pickle.loads(pickle.dumps((model, optimizer))),
    ],
    ids=["state_dict", "deepcopy", "pickle"],
)
@pytest.mark.parametrize("edit", EDITS)
def test_resume_after_group_edit_is_bit_exact(edit, resume):
    original = make_model_and_optimizer()
    run_steps(*original, range(2))
    edit_groups(*original, EDITS[edit])
    resumed = resume(*original, edit)
    for pair in (original, resumed):
        run_steps(*pair, range(2, 4))
    assert_bitwise_equal(resumed[0], original[0])
    assert_bitwise_equal(resumed[1], original[1])


@pytest.mark.parametrize("has_model", [True, False])
def test_parameter_that_is_appended_again_keeps_its_state_and_route(has_model):
    model, optimizer = make_model_and_optimizer()
    run_steps(model, optimizer, [0])
    edit_groups(model, optimizer, EDITS["remove"])
    run_steps(model, optimizer, [1])
    optimizer.state_dict()
    if not has_model:
        model, optimizer = copy.deepcopy((model, optimizer))
    edit_groups(model, optimizer, EDITS["reorder"])
    run_steps(model, optimizer, [2])
    expected = train_separately([INITIAL_GROUPS, EDITS["remove"], EDITS["reorder"]])
    assert_models_close(model, expected)


@pytest.mark.parametrize("step_count", [0, 1])
def test_removed_parameter_keeps_its_route_in_an_added_group(step_count):
    model = SquareNet()
    optimizer = MiMuon([{"params": model}], lr=0.02)
    expected = get_routes_by_name(optimizer)
    run_steps(model, optimizer, range(step_count))
    optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop(0)]})
    run_steps(model, optimizer, [1])
    assert get_routes_by_name(optimizer) == expected
    assert optimizer.state[model.table.weight]["step"] == step_count + 1


@pytest.mark.parametrize("edit", ["remove", "reverse", "clear"])
def test_skipped_step_count_survives_a_change_of_the_first_group(edit):
    model, optimizer = make_model_and_optimizer()
    set_gradients(model, 0)
    model.first.weight.grad[0, 0] = torch.nan
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    if edit == "clear":
        optimizer.param_groups.clear()
        optimizer.add_param_group({"params": model})
    else:
        optimizer.param_groups = optimizer.param_groups[: 0 if edit == "remove" else None : -1]
    assert optimizer.report().skipped_steps == 1
    assert optimizer.state_dict()["param_groups"][0]["skipped_steps"] == 1


def test_matrix_moves_to_an_adamw_group_only_without_state():
    model, optimizer = make_model_and_optimizer()
    optimizer.add_param_group({"params": [], "algorithm": "adamw", "lr": 1e-3})
    run_steps(model, optimizer, [0])
    edit_groups(model, optimizer, [["table"], ["second", "head"], ["first"]])
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"'first\.weight'.*delete optimizer\.state"):
        optimizer.step()
    assert_bitwise_equal(model, before)
    del optimizer.state[model.first.weight]
    optimizer.step()
    assert get_routes_by_name(optimizer)["first.weight"][0] == "adamw"


def test_parameter_in_two_groups_raises():
    model, optimizer = make_model_and_optimizer()
    optimizer.param_groups[1]["params"].append(model.first.weight)
    with pytest.raises(ValueError, match=r"'first\.weight'.* listed twice"):
        run_steps(model, optimizer, [0])


def test_parameters_swapped_through_placeholders_are_freed_and_keep_their_routes():
    """This is the sequence of accelerate's FSDP2 `prepare`. New tensors reuse the freed ids."""
    optimizer = MiMuon([{"params": SquareNet()}], lr=0.02)
    expected, params = get_routes_by_name(optimizer), optimizer.param_groups[0]["params"]
    storages = [weakref.ref(param.untyped_storage()) for param in params]
    params[:] = [torch.empty(1) for _ in params]
    gc.collect()
    assert all(storage() is None for storage in storages)
    optimizer.param_groups[0]["params"] = [nn.Parameter(torch.ones(6, 6)) for _ in params]
    assert get_routes_by_name(optimizer) == expected


def test_parameters_keep_their_routes_through_swap_tensors_and_a_removal():
    model = SquareNet()
    run_steps(model, optimizer := MiMuon([{"params": model}], lr=0.02), [0])
    expected = get_routes_by_name(optimizer)
    for param in model.parameters():
        torch.utils.swap_tensors(param, nn.Parameter(param.detach().clone()))
    del optimizer.param_groups[0]["params"][1], expected["first.weight"]
    assert get_routes_by_name(optimizer) == expected


def test_replacement_combined_with_removal_requires_model():
    model = SquareNet()
    with_model, without_model = MiMuon(model, lr=0.02), MiMuon([{"params": model}], lr=0.02)
    expected = get_routes_by_name(with_model)
    model.load_state_dict(SquareNet().state_dict(), assign=True)
    for optimizer in (with_model, without_model):
        optimizer.param_groups[0]["params"] = list(model.parameters())[:-1]
    del expected["head.weight"]
    assert get_routes_by_name(with_model) == expected
    with pytest.raises(ValueError, match=r"which one replaces.*model="):
        without_model.step()
