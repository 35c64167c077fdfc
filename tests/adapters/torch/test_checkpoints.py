"""`state_dict` and `load_state_dict`, directly and through torch.distributed.checkpoint."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.utils._pytree import tree_map_only

from mimuon.adapters.torch import MiMuon
from mimuon_core.checkpoint.schema import TORCH_ROUTE

from ...drivers import TorchLazy
from .small_model import Net, assert_bitwise_equal, get_routes_by_name, make_trained_model, train


def test_state_of_bfloat16_params_round_trips():
    model = Net().bfloat16()
    train(model, optimizer := MiMuon(model, lr=0.02), range(3))
    resumed = MiMuon(Net().bfloat16(), lr=0.5)
    resumed.load_state_dict(optimizer.state_dict())
    assert_bitwise_equal(resumed, optimizer)


def test_loaded_state_does_not_alias_source():
    _, source = make_trained_model()
    expected, (model, loader) = copy.deepcopy(source), make_trained_model(0)
    loader.load_state_dict(source.state_dict())
    train(model, loader, [0])
    assert_bitwise_equal(source, expected)


def test_matrix_state_holds_only_momentum_scalars_and_route():
    model, optimizer = make_trained_model()
    sizes = sorted(x.numel() for x in optimizer.state[model.up.weight].values())
    assert sizes == [1] * 14 + [160, 512]


def test_unnamed_params_get_saved_routes():
    _, optimizer = make_trained_model()
    resumed = MiMuon(Net().parameters(), lr=0.02)
    resumed.load_state_dict(optimizer.state_dict())
    assert get_routes_by_name(resumed) == get_routes_by_name(optimizer)


@pytest.mark.parametrize(
    "state_dict_kwargs",
    [{}, {"full_state_dict": True}, {"flatten_optimizer_state_dict": True}],
    ids=str,
)
@pytest.mark.parametrize("options", [{}, {"tau_ratio": 0.1}], ids=str)
def test_distributed_state_dict_loads_with_each_option(state_dict_kwargs, options):
    saver, state_dict_options = make_trained_model(**options), StateDictOptions(**state_dict_kwargs)
    for loader in (make_trained_model(0, **options), make_trained_model(1, **options)):
        set_optimizer_state_dict(
            *loader,
            get_optimizer_state_dict(*saver, options=state_dict_options),
            options=state_dict_options,
        )
        assert loader[1].report() == saver[1].report()
        assert loader[1].param_groups[0]["tau_ratio"] == options.get("tau_ratio", 0.005)


def test_routes_are_preserved_when_params_are_regrouped():
    """Two pipeline stages are saved separately, and loaded into one optimizer."""
    flat_options = StateDictOptions(flatten_optimizer_state_dict=True)
    model, saved, expected = Net(), {}, {}
    for layers, options in [
        ([model.table, model.up], {"split": {"up.weight": 2}}),
        ([model.down, model.head], {"layout": {"down.weight": "in out"}}),
    ]:
        stage = MiMuon(nn.ModuleList(layers).parameters(), lr=0.02, model=model, **options)
        train(model, stage, range(3))
        saved |= get_optimizer_state_dict(model, stage, options=flat_options)
        expected |= get_routes_by_name(stage)
    merged_optimizer = MiMuon(model, lr=0.02, split={"up.weight": 2})
    model.zero_grad()
    set_optimizer_state_dict(model, merged_optimizer, saved, options=flat_options)
    assert get_routes_by_name(merged_optimizer) == expected
    assert expected["down.weight"] == ("mimuon", (20, 8))


@pytest.mark.parametrize("step_count", [0, 2])
def test_param_without_state_keeps_saved_route(step_count):
    model = Net()
    optimizer = MiMuon(model, lr=0.02, adamw=["down.weight"])
    model.down.requires_grad_(False)
    train(model, optimizer, range(step_count))
    resumed = MiMuon(Net(), lr=0.02)
    resumed.load_state_dict(optimizer.state_dict())
    assert get_routes_by_name(resumed)["down.weight"][0] == "adamw"


def test_routes_are_saved_after_state_tensors_are_zeroed():
    _, optimizer = make_trained_model(adamw=["down.weight"])
    for state in optimizer.state.values():
        for x in state.values():
            x.zero_()
    resumed = MiMuon(Net(), lr=0.02)
    resumed.load_state_dict(optimizer.state_dict())
    assert get_routes_by_name(resumed) == get_routes_by_name(optimizer)


def test_load_hooks_receive_unwrapped_state():
    _, optimizer = make_trained_model()
    seen_keys = []
    optimizer.register_load_state_dict_pre_hook(
        lambda _, saved: seen_keys.append(set(saved["state"][0]))
    )
    optimizer.register_load_state_dict_post_hook(
        lambda o: seen_keys.append(set(next(iter(o.state.values()))))
    )
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen_keys == [{TORCH_ROUTE, "exp_avg", "exp_avg_sq", "step", "usual_share"}] * 2


def make_edited_state_dict(edit):
    saved = make_trained_model(6, lr=0.5)[1].state_dict()
    edit(saved)
    return saved


@pytest.mark.parametrize(
    ("make_state_dict", "message"),
    [
        (lambda: torch.optim.AdamW(Net().parameters()).state_dict(), "not saved by MiMuon"),
        (lambda: Net().state_dict(), "not saved by MiMuon"),
        (
            lambda: make_edited_state_dict(
                lambda saved: saved["param_groups"][0].update(format_version=4)
            ),
            "version 4.*Upgrade",
        ),
        (
            lambda: make_edited_state_dict(
                lambda saved: saved["param_groups"].append(saved["param_groups"][0])
            ),
            "2 parameter groups",
        ),
        (
            lambda: make_edited_state_dict(lambda saved: saved["state"][3].pop("tau")),
            "'down.weight' .* 'tau' is missing",
        ),
        (
            lambda: make_edited_state_dict(lambda saved: saved["state"][3].pop("votes")),
            "'votes' is missing",
        ),
        (
            lambda: make_edited_state_dict(lambda saved: saved["state"][3][TORCH_ROUTE].zero_()),
            "routes cannot be read",
        ),
        (
            lambda: make_edited_state_dict(
                lambda saved: saved["param_groups"][0].update(momentum=7)
            ),
            "momentum must be",
        ),
    ],
)
def test_invalid_state_dict_raises_and_leaves_optimizer_unchanged(make_state_dict, message):
    _, optimizer = make_trained_model()
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(make_state_dict())
    assert_bitwise_equal(optimizer, make_trained_model()[1])


@pytest.mark.parametrize("entry", [None, {}, TORCH_ROUTE], ids=["removed", "empty", "route only"])
@pytest.mark.parametrize(("index", "key"), [(3, "momentum"), (4, "exp_avg")])
def test_checkpoint_missing_trainable_param_state_raises(index, key, entry):
    saved = make_trained_model(6, lr=0.5)[1].state_dict()
    state = saved["state"].pop(index)
    if entry is not None:
        saved["state"][index] = {entry: state[entry]} if entry else {}
    _, optimizer = make_trained_model()
    with pytest.raises(ValueError, match=rf"'down\..*state\[{index}\] has no '{key}'"):
        optimizer.load_state_dict(saved)
    assert_bitwise_equal(optimizer, make_trained_model()[1])


def test_flattened_checkpoint_missing_trainable_param_state_raises():
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    saved = get_optimizer_state_dict(*make_trained_model(), options=options)
    saved = {key: x for key, x in saved.items() if not key.startswith("state.down.weight.")}
    with pytest.raises(ValueError, match=r"'down\.weight'.*'momentum'"):
        set_optimizer_state_dict(*make_trained_model(0), saved, options=options)


@pytest.mark.parametrize("flatten", [False, True])
def test_loader_may_drop_state_of_frozen_param(flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    saver, (model, optimizer) = make_trained_model(), make_trained_model(0)
    saved = get_optimizer_state_dict(*saver, options=options)
    model.down.requires_grad_(False)
    set_optimizer_state_dict(model, optimizer, saved, options=options)
    assert not optimizer.state.get(model.down.weight)
    assert optimizer.state[model.up.weight]["step"] == 4


def test_state_reduced_to_its_route_is_saved_as_no_state():
    model, optimizer = make_trained_model()
    optimizer.state[model.up.weight] = {TORCH_ROUTE: optimizer.state[model.up.weight][TORCH_ROUTE]}
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, [4])
    assert [optimizer.state[x.weight]["step"] for x in (model.up, model.down)] == [1, 5]


def train_on_lazy_device(step_count):
    """Return a model and its optimizer on torch's lazy device, a real non-CPU device."""
    with TorchLazy.activate():
        model = Net().to("lazy")
    optimizer = MiMuon(model, lr=0.02, ns_dtype="float32", tau=0)
    for _ in range(step_count):
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()
        optimizer.zero_grad()
        torch._lazy.mark_step()
    return model, optimizer


def assert_same_state_on_cpu(first, second):
    states = [optimizer.state_dict()["state"] for optimizer in (first, second)]
    assert_bitwise_equal(*tree_map_only(torch.Tensor, torch.Tensor.cpu, states))


@pytest.mark.parametrize(
    "extra_options", [{}, {"cpu_offload": True}, {"broadcast_from_rank0": True}], ids=str
)
@pytest.mark.parametrize("is_moved", [False, True])
def test_full_state_dict_loads_on_non_cpu_device(extra_options, is_moved):
    saver = make_trained_model(2)
    if is_moved:  # the state stays on the CPU until the next step
        model, optimizer = make_trained_model(1)
        optimizer.zero_grad()
        with TorchLazy.activate():
            for param in model.parameters():
                torch.utils.swap_tensors(param, nn.Parameter(param.detach().to("lazy")))
    else:
        model, optimizer = train_on_lazy_device(1)
    options = StateDictOptions(full_state_dict=True, **extra_options)
    dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        saved = get_optimizer_state_dict(*saver, options=options)
        set_optimizer_state_dict(model, optimizer, saved, options=options)
    finally:
        dist.destroy_process_group()
    assert optimizer.state[model.up.weight]["momentum"].device.type == "lazy"
    assert_same_state_on_cpu(optimizer, saver[1])


def test_write_to_state_dict_updates_state_on_non_cpu_device():
    model, optimizer = train_on_lazy_device(1)
    optimizer.state_dict()["state"][1]["step"].fill_(40)
    assert optimizer.state[model.up.weight]["step"].item() == 40
