"""The torch.optim conventions that schedulers, wrappers and trainers rely on."""

import copy
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from mimuon.adapters.torch import MiMuon

from .small_model import (
    Net,
    assert_bitwise_equal,
    compute_loss,
    get_routes_by_name,
    make_trained_model,
    train,
)


@pytest.mark.parametrize(
    "make_scheduler",
    [
        lambda optimizer: lr_scheduler.LinearLR(optimizer, 1 / 3, 0.0, 10),
        lambda optimizer: lr_scheduler.OneCycleLR(
            optimizer, 0.02, total_steps=10, anneal_strategy="linear"
        ),
    ],
)
def test_negative_lr_from_scheduler_is_accepted(make_scheduler):
    model, optimizer = make_trained_model(0)
    scheduler = make_scheduler(optimizer)
    for step in range(10):
        train(model, optimizer, [step])
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] < 0
    _, resumed = make_trained_model(0)
    resumed.load_state_dict(optimizer.state_dict())
    train(model, optimizer, [10])
    assert optimizer.state[model.up.weight]["step"] == 11


def test_negative_lr_without_scheduler_raises():
    model, optimizer = make_trained_model(1)
    optimizer.param_groups[0]["lr"] = -0.02
    with pytest.raises(ValueError, match="lr must be"):
        train(model, optimizer, [1])


def test_added_groups_are_routed_as_in_constructor():
    model = nn.ModuleDict({"table": nn.Embedding(9, 4), "mix": nn.Conv1d(4, 4, 3)})
    model["classifier"] = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))
    optimizer = MiMuon(model["classifier"][0].parameters(), lr=0.02, model=model)
    model["late"] = nn.ConvTranspose1d(4, 2, 3)
    for module in (model["classifier"][1], model["table"], model["mix"], model["late"]):
        optimizer.add_param_group({"params": module.parameters()})
    assert get_routes_by_name(optimizer) == get_routes_by_name(MiMuon(model, lr=0.02))
    assert get_routes_by_name(optimizer)["classifier.0.weight"][0] == "mimuon"


@pytest.mark.parametrize(
    "group",
    [{"weight_decay": 0.0, "adamw_lr_ratio": 1}, {"algorithm": "adamw", "lr": 0.1}],
    ids=str,
)
def test_group_weight_decay_can_be_scheduled(group):
    bias = nn.Parameter(torch.ones(3))
    optimizer, bias.grad = MiMuon([{"params": [bias], **group}], 0.1, weight_decay=9), 0 * bias.data
    optimizer.step()
    assert (bias == 1).all()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["weight_decay"] = 2.0
    optimizer.step()
    torch.testing.assert_close(bias.data, torch.full((3,), 0.8))


@pytest.mark.parametrize(
    "entry",
    [
        {"adamw": ["*"]},
        {"use_fallback": True},
        {"beta1": 0.8},
        {"epsilon": 1e-6},
        {"cautious_wd": True},
        {"maximize": True},
        {"weight_decy": 0.1},
        {"nestrov": True},
    ],
    ids=str,
)
def test_unsupported_group_key_raises_at_construction_and_step(entry):
    with pytest.raises(ValueError, match=f"group key '{next(iter(entry))}'"):
        MiMuon([{"params": Net(), **entry}], lr=0.02)
    model, optimizer = make_trained_model(1)
    optimizer.param_groups[0].update(entry)
    saved = optimizer.state_dict()
    with pytest.raises(ValueError, match="group key"):
        train(model, optimizer, [1])
    optimizer.load_state_dict(saved)  # release 0.1.0 could save such a group
    train(model, optimizer, [1])


def test_custom_group_keys_are_preserved():
    keys = {"lr_scale": 0.5, "name": "a", "max_momentum": 0.9, "maximize": False, "wd_mult": 1}
    assert MiMuon([{"params": Net(), **keys}], lr=1).param_groups[0].items() >= keys.items()


@pytest.mark.parametrize(
    "entry", [{"algorithm": "adamw"}, {"layout": "in out"}, {"split": (4, 16)}]
)
def test_route_change_after_construction_raises(entry):
    model = Net()
    train(model, optimizer := MiMuon([model.up.weight], lr=0.02), [0])
    optimizer.param_groups[0].update(entry)
    with pytest.raises(ValueError, match="keeps the route"):
        optimizer.step()


def test_named_parameters_set_param_names_as_in_torch():
    model = Net()
    mimuon, adamw = (cls(model.up.named_parameters(), lr=1) for cls in (MiMuon, torch.optim.AdamW))
    for optimizer in (mimuon, adamw):
        optimizer.add_param_group({"params": model.down.named_parameters("down")})
    names = [
        [g["param_names"] for g in optimizer.state_dict()["param_groups"]]
        for optimizer in (mimuon, adamw)
    ]
    assert names[0] == names[1]
    mimuon.add_param_group({"params": model.head.parameters()})  # torch rejects unnamed params here
    assert "param_names" not in MiMuon(model.parameters(), lr=1).param_groups[0]


def test_step_count_saved_as_python_number_loads():
    saved, (_, resumed) = copy.deepcopy(make_trained_model()[1].state_dict()), make_trained_model(0)
    for state in saved["state"].values():
        state["step"] = state["step"].item()
    resumed.load_state_dict(saved)
    assert_bitwise_equal(resumed, make_trained_model()[1])


def test_non_dict_group_raises():
    with pytest.raises(TypeError, match="is a dict with 'params', not a list"):
        make_trained_model(0)[1].add_param_group([nn.Parameter(torch.ones(2))])


def test_state_entries_of_wrapper_are_preserved():
    model, optimizer = make_trained_model(0)
    optimizer.state[model.up.weight]["slow_weight"] = torch.ones(20, 8)
    optimizer.state["wrapper"] = {"count": 3}
    train(model, optimizer, range(2))
    resumed_model, resumed = make_trained_model(0)
    resumed.load_state_dict(optimizer.state_dict())
    assert_bitwise_equal(resumed, optimizer)
    assert resumed.state[resumed_model.up.weight].keys() >= {"slow_weight", "momentum"}


@pytest.mark.parametrize("state_source", ["loaded", "copied"])
def test_state_created_in_inference_mode_can_be_updated(state_source):
    (model, optimizer), (resumed_model, resumed) = make_trained_model(), make_trained_model()
    with torch.inference_mode():
        if state_source == "loaded":
            resumed.load_state_dict(optimizer.state_dict())
        else:
            for state in resumed.state.values():
                state.update(copy.deepcopy(state))
    train(model, optimizer, [4])
    train(resumed_model, resumed, [4])
    assert_bitwise_equal(resumed_model, model)


@pytest.mark.slow
def test_step_runs_during_interpreter_shutdown():
    script = """if True:
        import atexit, torch
        from mimuon.adapters.torch import MiMuon
        from mimuon.backends.torch import thread_pool
        torch.set_num_threads(2)
        thread_pool._MIN_WORKER_FLOPS = 1
        params = [torch.zeros(shape, requires_grad=True) for shape in [(30, 40), (40, 31)]]
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer = MiMuon(params, lr=1)
        optimizer.step()
        has_pool = thread_pool._get_pool.cache_info().currsize
        assert has_pool or not thread_pool._get_thread_limit_setters()
        atexit.register(lambda: (optimizer.step(), print(int(optimizer.state[param]["step"]))))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "2\n"


def test_skipped_step_warns_at_call_site_and_100_consecutive_skips_raise():
    model, optimizer = make_trained_model(0)
    lr_scheduler.ConstantLR(optimizer)  # adds a stack frame by wrapping `step`

    def run_steps(step_count, loss_scale):
        for _ in range(step_count):
            optimizer.zero_grad()
            (loss_scale * compute_loss(model, 0)).backward()
            optimizer.step()

    with warnings.catch_warnings(record=True, action="default") as caught:
        run_steps(99, torch.nan)
        run_steps(1, 1.0)
        run_steps(99, torch.nan)
        with pytest.raises(RuntimeError, match=r"100 steps in a row.*'table\.weight'"):
            run_steps(1, torch.nan)
    assert [warning.filename for warning in caught] == [__file__] * 199


def make_optimizer_on_shared_storage(dtype, second_columns):
    buffer = torch.ones(4, 12, dtype=dtype)
    params = [nn.Parameter(buffer[:, :6]), nn.Parameter(buffer[:, second_columns])]
    for param in params:
        param.grad = torch.ones_like(param)
    return buffer, MiMuon(params, lr=0.25, tau=torch.inf, momentum=0)


def test_params_on_shared_storage_update_unless_overlapping_in_half_precision():
    buffer, optimizer = make_optimizer_on_shared_storage(torch.float32, slice(0, 6))
    optimizer.step()
    assert (buffer[:, :6] == 0.5).all()
    buffer, optimizer = make_optimizer_on_shared_storage(
        torch.bfloat16, slice(6, 12)
    )  # interleaved, but disjoint
    optimizer.step()
    assert (buffer == 0.75).all()
    buffer, optimizer = make_optimizer_on_shared_storage(torch.bfloat16, slice(5, 9))
    with pytest.raises(ValueError, match=r"'0' .* and .*'1' .* share memory"):
        optimizer.step()
    assert (buffer == 1).all()


def test_compensation_buffer_tracks_param_dtype():
    model, optimizer = make_trained_model(1)
    for dtype, expected in [
        (torch.bfloat16, torch.int16),
        (torch.half, torch.half),
        (torch.float, None),
    ]:
        train(model.to(dtype), optimizer, [1])
        assert getattr(optimizer.state[model.up.weight].get("remainder"), "dtype", None) == expected


@pytest.mark.parametrize("key", ["routes", "skipped_steps", "lr", "params"])
def test_missing_group_key_in_state_dict_is_named_in_error(key):
    saved = make_trained_model()[1].state_dict()
    del saved["param_groups"][0][key]
    with pytest.raises(ValueError, match=f"corrupt: it has no '{key}'"):
        make_trained_model(0)[1].load_state_dict(saved)


@pytest.mark.slow
def test_pretrained_model_loss_reduction_in_bfloat16_matches_float32():
    from benchmarks.half import measure_loss_reduction

    bfloat16_reduction, float32_reduction = (
        measure_loss_reduction("distilbert/distilgpt2", dtype, 2e-5, 6)
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert float32_reduction > 0.003
    # The bounds are loose: so few bfloat16 values change that rounding noise is visible.
    assert 0.9 < bfloat16_reduction / float32_reduction < 1.25
