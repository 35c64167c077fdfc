"""`MiMuon.from_optimizers`, against the real optimizers. dion's tests need it to be installed."""

import copy
import pickle
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, NAdam, lr_scheduler

from mimuon.adapters.torch import MiMuon

from ...matrices import assert_close
from .small_model import Net, train

SHAPES = {"tall": (48, 16), "wide": (12, 40), "embed": (10, 16), "bias": (7,)}


def make_params(shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return {name: nn.Parameter(torch.randn(x, generator=generator)) for name, x in shapes.items()}


@contextmanager
def replace_bfloat16_by_float32():
    """The other Muons' Newton-Schulz in bfloat16 is up to 15% off, which would hide a fault."""
    with (
        mock.patch.object(torch.Tensor, "bfloat16", lambda x: x.float().clone()),
        mock.patch.object(torch, "bfloat16", torch.float32),
    ):
        yield


def run_step(params, optimizers, seed):
    """Return each parameter's change."""
    generator, before = torch.Generator().manual_seed(seed), copy.deepcopy(params)
    for param in params.values():
        param.grad = torch.randn(param.shape, generator=generator).to(param.dtype)
    for optimizer in optimizers:
        with nullcontext() if isinstance(optimizer, MiMuon) else replace_bfloat16_by_float32():
            optimizer.step()
    return {name: (param - before[name]).detach() for name, param in params.items()}


def assert_next_steps_match(make_optimizers, shapes=SHAPES, warmup_step_count=4):
    runs = []
    for is_converted in (False, True):
        optimizers = make_optimizers(params := make_params(shapes))
        for seed in range(warmup_step_count):
            run_step(params, optimizers, seed + 10)
        if is_converted:
            optimizers = [MiMuon.from_optimizers(*optimizers)]
        runs.append([run_step(params, optimizers, seed) for seed in (1, 2)])
    for expected, actual in zip(*runs):
        for name in shapes:
            assert_close(actual[name], expected[name])


def make_torch_optimizers(params, adam_class=AdamW, weight_decay=0.2, **options):
    groups = [{"params": [params["tall"]]}, {"params": [params["wide"]], "lr": 0.05}]
    others = [{"params": [params["embed"]], "betas": (0.5, 0.8)}, {"params": [params["bias"]]}]
    return [
        adam_class(others, lr=0.03, eps=0.1, weight_decay=weight_decay),
        torch.optim.Muon(groups, lr=0.02, **options),
    ]


def make_jordan_groups(params):
    matrices = [param for name, param in params.items() if name not in ("embed", "bias")]
    return [
        {"params": [params["embed"], params["bias"]], "lr": 0.03, "use_muon": False},
        {"params": matrices, "momentum": 0.8, "weight_decay": 0.1, "use_muon": True},
    ]


def make_jordan_optimizer(params):
    import muon

    return muon.SingleDeviceMuonWithAuxAdam(make_jordan_groups(params))


@pytest.mark.parametrize("warmup_step_count", [0, 4])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.7, "adjust_lr_fn": "match_rms_adamw"},
        {"ns_steps": 2, "ns_coefficients": (2.0, -1.5, 0.5), "adam_class": Adam, "weight_decay": 0},
    ],
    ids=["default", "scaling", "coefficients"],
)
def test_torch_muon_and_adamw_steps_are_reproduced(options, warmup_step_count):
    assert_next_steps_match(partial(make_torch_optimizers, **options), SHAPES, warmup_step_count)


def test_jordan_steps_are_reproduced():
    import muon

    shapes = SHAPES | {"experts": (3, 24, 8)}
    assert_next_steps_match(lambda params: [make_jordan_optimizer(params)], shapes)
    assert_next_steps_match(lambda x: [muon.SingleDeviceMuon(list(x.values()))], {"embed": (9, 20)})


def test_layouts_follow_source_and_not_model():
    import muon

    model = nn.ModuleList([nn.MultiheadAttention(8, 2), nn.Embedding(9, 4), nn.Conv2d(2, 6, 3)])
    params = [model[0].in_proj_weight, model[1].weight, model[2].weight]
    for group in [params[:1], params]:
        optimizer = MiMuon.from_optimizers(muon.SingleDeviceMuon(group), model=model)
        expected = [("0.in_proj_weight", (24, 8)), ("1.weight", (9, 4)), ("2.weight", (6, 18))]
        assert [(row.name, row.shape) for row in optimizer.report().rows] == expected[: len(group)]


@pytest.mark.may_skip
@pytest.mark.parametrize(
    ("options", "group_options", "shape"),
    [
        ({}, {}, (48, 16)),
        ({"nesterov": True, "mu": 0.7, "use_polar_express": False}, {"num_heads": 4}, (48, 24)),
        ({"adjust_lr": "rms_norm", "cautious_wd": True}, {"split_sizes": (32, 8, 8)}, (48, 16)),
        ({"adjust_lr": None, "flatten": True}, {}, (8, 4, 3, 3)),
        ({}, {}, (3, 24, 8)),
    ],
    ids=str,
)
def test_dion_steps_are_reproduced(options, group_options, shape):
    dion = pytest.importorskip("dion")

    def make_optimizers(params):
        groups = [{"params": [params["w"]], **group_options}]
        groups += [{"params": [params["bias"]], "algorithm": "adamw", "lr": 0.03}]
        return [dion.Muon(groups, lr=0.02, weight_decay=0.3, betas=(0.5, 0.8), **options)]

    with torch.compiler.set_stance("force_eager"):
        assert_next_steps_match(make_optimizers, {"w": shape, "bias": (7,)})


class FakeDion(torch.optim.Optimizer):
    """Has the group keys, state keys and attribute of dion's `Muon`, and takes no step."""

    def __init__(self, params, function_name="polar_express", **options):
        defaults = {"lr": torch.tensor(0.01), "mu": 0.75, "beta1": 0.9, "beta2": 0.95, "step": 3}
        defaults |= {"weight_decay": 0.01, "cautious_wd": False, "algorithm": "muon"}
        defaults |= {"epsilon": 1e-8, "nesterov": False, "flatten": False, "adjust_lr": None}
        super().__init__(params, defaults | options)
        self._newton_schulz_func = type(function_name, (), {})
        self.state.update({param: {"momentum": torch.ones_like(param)} for param in params})


def test_dion_momentum_sum_becomes_average_and_its_keys_work():
    param = make_params()["tall"]
    optimizer = MiMuon.from_optimizers(source := FakeDion([param]))
    (group,) = optimizer.param_groups
    assert (optimizer.state[param]["momentum"] == 0.25).all()
    assert group["algorithm"] == "muon"
    group["mu"] = 0.5
    group["lr"].fill_(0.0)
    param.grad = torch.ones_like(param)
    optimizer.step()
    assert (optimizer.state[param]["momentum"] == 0.625).all()
    assert source.param_groups[0]["lr"] > 0
    assert (source.state[param]["momentum"] == 1).all()


def test_scheduler_momentum_warmup_and_use_muon_work_on_result():
    runs = []
    for is_converted in (False, True):
        optimizer = make_jordan_optimizer(params := make_params())
        make_scheduler = partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 0.7**step)
        scheduler = make_scheduler(optimizer)
        for step in range(5):
            if step == 2 and is_converted:
                optimizer = MiMuon.from_optimizers(optimizer)
                scheduler = make_scheduler(optimizer, last_epoch=scheduler.last_epoch - 1)
            for group in optimizer.param_groups:
                if group["use_muon"]:
                    group["momentum"] = 0.1 + 0.2 * step
                if "betas" in group:
                    group["betas"] = group["betas"][0] - 0.1, 0.9
            changes = run_step(params, [optimizer], step)
            scheduler.step()
        runs.append(changes)
    for name, expected in runs[0].items():
        assert_close(runs[1][name], expected)


def test_result_keeps_state_and_source_keys_through_checkpoints():
    source = make_jordan_optimizer(params := make_params())
    run_step(params, [source], 0)
    loaded_source = make_jordan_optimizer(params)
    loaded_source.load_state_dict(source.state_dict())
    optimizer = MiMuon.from_optimizers(loaded_source)
    resumed = MiMuon.from_optimizers(make_jordan_optimizer(params))
    resumed.load_state_dict(optimizer.state_dict())
    for result in (resumed, pickle.loads(pickle.dumps(optimizer))):
        assert [group.get("use_muon") for group in result.param_groups] == [False, True]
        momentum = result.state[result.param_groups[1]["params"][0]]["momentum"]
        assert torch.equal(momentum, source.state[params["tall"]]["momentum_buffer"])


def test_half_precision_state_is_upcast():
    params = {name: nn.Parameter(x.detach().bfloat16()) for name, x in make_params().items()}
    run_step(params, sources := make_torch_optimizers(params), 0)
    optimizer = MiMuon.from_optimizers(*sources)
    expected = sources[0].state[params["bias"]]["exp_avg_sq"].float()
    assert torch.equal(optimizer.state[params["bias"]]["exp_avg_sq"], expected)
    assert all(change.any() for change in run_step(params, [optimizer], 1).values())


def test_overrides_replace_group_values():
    sources = make_torch_optimizers(make_params())
    sources[1].param_groups[0] |= {"initial_lr": 0.02, "label": "first"}
    optimizer = MiMuon.from_optimizers(*sources, lr=0.5, weight_decay=0, tau=0, adamw_eps=0.5)
    groups = optimizer.param_groups
    assert [(x["lr"], x["weight_decay"]) for x in groups] == [(0.03, 0.2)] * 2 + [(0.5, 0)] * 2
    assert {(x["tau"], x["adamw_eps"]) for x in groups} == {(0, 0.5)}
    assert (groups[2].get("initial_lr"), groups[2]["label"]) == (None, "first")


@pytest.mark.parametrize(
    ("make_optimizer", "message"),
    [
        (partial(AdamW, amsgrad=True), "AdamW's amsgrad=True"),
        (partial(AdamW, maximize=True), "maximize=True"),
        (partial(Adam, weight_decay=0.1), "weight_decay=0.1.*Use AdamW"),
        (partial(torch.optim.Muon, eps=0.01), "eps=0.01"),
        (partial(FakeDion, algorithm="lion"), "algorithm='lion'"),
        (partial(FakeDion, function_name="<lambda>"), "newton_schulz_func.*ns_coefficients"),
        (partial(FakeDion, muon_beta2=0.9), "muon_beta2=0.9"),
        (SGD, "SGD's"),
        (NAdam, "does not know NAdam"),
    ],
)
def test_unsupported_option_raises_error_that_names_it(make_optimizer, message):
    with pytest.raises(ValueError, match=message):
        MiMuon.from_optimizers(make_optimizer([make_params()["tall"]]))


def test_invalid_arguments_and_corrupt_state_raise():
    run_step(params := make_params(), sources := make_torch_optimizers(params), 0)
    with pytest.raises(TypeError, match=r"separate arguments, not \['list'\]"):
        MiMuon.from_optimizers(sources)
    with pytest.raises(ValueError, match="no adamw_lr_ratio"):
        MiMuon.from_optimizers(*sources, adamw_lr_ratio=0.1)
    sources[1].state[params["wide"]]["momentum_buffer"][0] = torch.nan
    with pytest.raises(ValueError, match="momentum"):
        MiMuon.from_optimizers(*sources)


@pytest.mark.parametrize(
    ("keyword", "hint"),
    [
        ("adjust_lr_fn", "lr_scaling"),
        ("betas", "adamw_betas"),
        ("eps", "adamw_eps"),
        ("cautious_wd", "cautious_weight_decay"),
        ("adamw_lr", "adamw_lr_ratio"),
        ("nestrov", "'nesterov'"),
        ("unknown", "help"),
    ],
)
def test_keyword_of_another_muon_raises_error_that_names_equivalent(keyword, hint):
    with pytest.raises(TypeError, match=f"no keyword '{keyword}'.*{hint}"):
        MiMuon(Net(), lr=0.02, **{keyword: None})


def test_lr_is_required_only_if_a_group_lacks_it():
    model = Net()
    groups = [{"params": model.head, "lr": 1e-3, "algorithm": "adamw"}, {"params": model.up}]
    with pytest.raises(ValueError, match="group 1 has none"):
        MiMuon(groups)
    groups[1]["lr"] = 0.05
    train(model, optimizer := MiMuon(groups, model=model), range(1))
    assert (optimizer.report().lr, optimizer.defaults["lr"]) == pytest.approx((0.05, 0.05))
    with pytest.raises(ValueError, match="ambiguous"):
        MiMuon([{"params": [torch.ones(3, requires_grad=True)], "lr": 1e-3}])
