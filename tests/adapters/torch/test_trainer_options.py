"""Learning rates under `attach`, `for_trainer` and `optimizer_for`, and their options on resume."""

import copy
import shutil

import pytest
import torch
from torch.optim import lr_scheduler

from mimuon.adapters.huggingface import optimizer_for

from .hugging_face_runs import (
    LEARNING_RATE,
    RELEASED_CHECKPOINTS,
    SCHEDULES,
    make_schedule,
    make_trainer,
)
from .small_model import Net, assert_bitwise_equal, train

pytestmark = pytest.mark.slow

MATRIX_PARAMS = {"up.weight", "down.weight"}
ADAMW_PARAMS = {name for name, _ in Net().named_parameters()} - MATRIX_PARAMS
APIS = ["attach", "for_trainer", "optimizer_for"]
LR_MULTIPLIER = 25 / 8**0.5  # for the 8 steps of `make_trainer`, each of which is an epoch
RELEASED_LR = 25 * LEARNING_RATE  # release 0.3.0 ignored the epoch count


@pytest.fixture(autouse=True)
def reset_gradient_state():
    """A trainer leaves its data loader in accelerate's global state, which breaks accumulation."""
    yield
    from accelerate.state import GradientState

    GradientState._reset_state()


@pytest.fixture
def run_trainer(tmp_path):
    def run(options=None, *, checkpoint=None, **arguments):
        trainer = make_trainer(tmp_path, options, **arguments)
        trainer.train(checkpoint and str(checkpoint))
        return trainer

    return run


@pytest.fixture
def save_checkpoint(run_trainer, tmp_path):
    def save(options, **arguments):
        run_trainer(options, save_steps=3, **arguments)
        return tmp_path / "checkpoint-3"

    return save


def get_logged(trainer, key):
    return [log[key] for log in trainer.state.log_history if "loss" in log]


def find_changed_names(model, initial):
    named_params = model.named_parameters()
    return {name for name, x in named_params if not torch.equal(x, initial[name])}


def load_weights(checkpoint):
    from safetensors.torch import load_file

    return load_file(checkpoint / "model.safetensors")


def assert_same_lrs(actual, expected, start):
    def read_lrs(trainer):
        report = trainer.optimizer.optimizer.report()
        return [*get_logged(trainer, "learning_rate")[start:], report.lr, report.adamw_lr]

    assert read_lrs(actual) == pytest.approx(read_lrs(expected), rel=1e-12, abs=0)


@pytest.mark.parametrize(
    ("options", "optim_args"), [({"lr": 0}, None), ({"lr": "0"}, None), ({}, "lr=0")]
)
def test_zero_lr_freezes_matrices_and_keeps_adamw_steps(run_trainer, tmp_path, options, optim_args):
    arguments = {"max_steps": 3, "weight_decay": 10.0, "max_grad_norm": 0}
    actual = run_trainer(options, optim_args=optim_args, **arguments)
    expected = make_trainer(tmp_path, **arguments)
    for name in MATRIX_PARAMS:
        expected.model.get_parameter(name).requires_grad_(False)
    expected.train()
    assert find_changed_names(actual.model, Net().state_dict()) == ADAMW_PARAMS
    torch.testing.assert_close(
        actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=5e-7
    )
    assert get_logged(actual, "learning_rate") == get_logged(actual, "mimuon/lr") == [0] * 3


@pytest.mark.parametrize(
    ("options", "arguments", "expected"),
    [
        ({"lr": 1e-3}, {"learning_rate": 0.0}, MATRIX_PARAMS),
        ({}, {"learning_rate": 0.0}, set()),
        ({"adamw_lr_ratio": 0}, {}, MATRIX_PARAMS),
        ({"lr": 0}, {"api": "for_trainer"}, set()),
        (
            {"lr": 1e-3},
            {"api": "optimizer_for", "learning_rate": 0.0},
            MATRIX_PARAMS | ADAMW_PARAMS,
        ),
    ],
)
def test_zero_value_freezes_only_its_tensors(run_trainer, options, arguments, expected):
    trainer = run_trainer(options, max_steps=2, **arguments)
    assert find_changed_names(trainer.model, Net().state_dict()) == expected


def test_lr_follows_schedule_when_trainer_lr_is_zero(run_trainer):
    trainer = run_trainer({"lr": 1e-3}, max_steps=2, learning_rate=0.0)
    assert get_logged(trainer, "learning_rate") == pytest.approx([1e-3, 5e-4])


def test_adamw_lr_ratio_is_relative_to_matrix_lr_unless_none(run_trainer):
    for ratio, expected in [(0.5, 12.5), (None, 1)]:
        trainer = run_trainer({"adamw_lr_ratio": ratio}, max_steps=1, lr_scheduler_type="constant")
        assert get_logged(trainer, "mimuon/adamw_lr") == pytest.approx([expected * LEARNING_RATE])


def test_group_with_zero_lr_stays_frozen(run_trainer):
    import transformers

    class Layerwise(transformers.Trainer):
        def create_optimizer(self, model=None):
            groups = [{"params": self.model.up.parameters(), "lr": 0}]
            self.optimizer = torch.optim.AdamW([*groups, {"params": self.model.down.parameters()}])

    trainer = run_trainer({"lr": 1e-3}, cls=Layerwise, max_steps=1)
    assert find_changed_names(trainer.model, Net().state_dict()) == {"down.weight", "down.bias"}


def record_lrs(trainer, read_lrs):
    """Train, and return what `read_lrs(optimizer)` gives directly after each step."""
    import transformers

    class Recorder(transformers.TrainerCallback):
        def on_optimizer_step(self, *args, **kwargs):
            lrs.append(read_lrs(trainer.optimizer.optimizer))

    lrs = []
    trainer.add_callback(Recorder)
    trainer.train()
    return torch.tensor(lrs, dtype=torch.float64)


def assert_follows_adamw_schedule(trainer, reference):
    def read_report(optimizer):
        lrs = {row.name: row.lr for row in optimizer.report().rows}
        return [lrs["head.weight"], lrs["head.bias"], lrs["up.weight"] / LR_MULTIPLIER]

    expected = record_lrs(reference, lambda x: [x.param_groups[i]["lr"] for i in (0, 1, 0)])
    torch.testing.assert_close(record_lrs(trainer, read_report), expected, rtol=1e-12, atol=0)
    expected_log = [LR_MULTIPLIER * lr for lr in get_logged(reference, "learning_rate")]
    assert get_logged(trainer, "learning_rate") == pytest.approx(expected_log)


@pytest.mark.parametrize(
    "schedule",
    [
        SCHEDULES["plateau"],
        SCHEDULES["greedy"],
        make_schedule("reduce_lr_on_plateau", mode="max", patience=0, min_lr=[1e-5, 3e-5]),
        make_schedule("greedy", patience=0, factor=0.5, min_lr=1e-5, max_lr=3e-4),
        make_schedule("cosine_with_min_lr", min_lr=1e-5),
        make_schedule("polynomial", lr_end=1e-5, power=2),
        make_schedule("warmup_stable_decay", num_decay_steps=3, min_lr_ratio=0.1),
    ],
    ids=lambda schedule: schedule["lr_scheduler_type"],
)
def test_adamw_lr_follows_builtin_schedule(tmp_path, schedule):
    trainers = (make_trainer(tmp_path, options, **schedule) for options in ({}, None))
    assert_follows_adamw_schedule(*trainers)


def set_scheduler(trainer, cls, **kwargs):
    trainer.lr_scheduler = cls(trainer.create_optimizer(), **kwargs)
    return trainer


@pytest.mark.parametrize(
    ("cls", "kwargs"),
    [
        (lr_scheduler.CosineAnnealingLR, {"T_max": 6, "eta_min": 1e-5}),
        (lr_scheduler.OneCycleLR, {"max_lr": [1e-3, 2e-3], "total_steps": 9}),
    ],
)
def test_adamw_lr_follows_custom_schedule(tmp_path, cls, kwargs):
    trainers = (make_trainer(tmp_path, options) for options in ({}, None))
    assert_follows_adamw_schedule(*(set_scheduler(x, cls, **kwargs) for x in trainers))


def test_for_trainer_stops_at_min_lr(run_trainer):
    trainer = run_trainer({}, api="for_trainer", **SCHEDULES["plateau"])
    assert trainer.optimizer.optimizer.report().adamw_lr == 1e-5


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("schedule", ["linear", "plateau"])
def test_resume_with_same_options_is_bit_exact(run_trainer, tmp_path, api, schedule):
    options = {"lr": 7e-4, "adamw_lr_ratio": 0.3, "normuon": True}
    arguments = {"api": api, **SCHEDULES[schedule]}
    expected = run_trainer(options, save_steps=3, **arguments)
    actual = run_trainer(options, checkpoint=tmp_path / "checkpoint-3", **arguments)
    assert_bitwise_equal(actual.model, expected.model)
    assert_bitwise_equal(actual.optimizer, expected.optimizer)


@pytest.mark.parametrize(
    ("api", "schedule", "saved_lr"),
    [
        ("attach", "linear", 1e-3),
        ("attach", "plateau", 0),
        ("for_trainer", "linear", 0),
        ("for_trainer", "greedy", 1e-3),
        ("optimizer_for", "linear", 1e-3),
        ("optimizer_for", "plateau", 1e-3),
    ],
)
def test_explicit_lr_overrides_checkpoint(run_trainer, save_checkpoint, api, schedule, saved_lr):
    arguments = {"api": api, **SCHEDULES[schedule]}
    checkpoint = save_checkpoint({"lr": saved_lr}, **arguments)
    actual = run_trainer({"lr": 2e-4}, checkpoint=checkpoint, **arguments)
    expected = run_trainer({"lr": 2e-4}, **arguments)
    assert_same_lrs(actual, expected, start=3)
    weight_decay = expected.optimizer.param_groups[0]["weight_decay"]
    assert actual.optimizer.param_groups[0]["weight_decay"] == pytest.approx(weight_decay)


@pytest.mark.parametrize("schedule", ["linear", "plateau"])
def test_resume_with_more_epochs_keeps_saved_multiplier(run_trainer, save_checkpoint, schedule):
    checkpoint = save_checkpoint({}, max_steps=4, **SCHEDULES[schedule])
    trainer = run_trainer({}, checkpoint=checkpoint, max_steps=9, **SCHEDULES[schedule])
    group = trainer.optimizer.param_groups[0]
    assert group["lr_multipliers"] == (12.5, 1)
    assert group["weight_decay"] == pytest.approx(0.1 / 12.5)


def test_zero_lr_on_resume_freezes_matrices(run_trainer, save_checkpoint):
    checkpoint = save_checkpoint({})
    trainer = run_trainer({"lr": 0}, checkpoint=checkpoint)
    assert find_changed_names(trainer.model, load_weights(checkpoint)) == ADAMW_PARAMS


@pytest.mark.parametrize("api", APIS)
def test_only_explicit_options_override_checkpoint(run_trainer, save_checkpoint, api):
    checkpoint = save_checkpoint({"lr": 1e-3, "momentum": 0.8, "weight_decay": 0.5}, api=api)
    options = {"tau": 0, "weight_decay": 0, "momentum_dtype": "bfloat16"}
    trainer = run_trainer(options, checkpoint=checkpoint, api=api, optim_args="normuon=true")
    expected = options | {"normuon": True, "momentum": 0.8}
    assert trainer.optimizer.param_groups[0].items() >= expected.items()
    assert get_logged(trainer, "learning_rate")[-1] == pytest.approx(1e-3 / 8)
    state = trainer.optimizer.state[trainer.model.up.weight]
    assert (state["step"], state["momentum"].dtype) == (8, torch.bfloat16)
    assert state["output_moment"].all()


@pytest.mark.parametrize(
    ("saved_options", "options"),
    [
        ({}, {"adamw": ["up.*"]}),
        ({"adamw": ["up.*"]}, {"adamw": []}),
        ({}, {"layout": {"up.weight": "in out"}}),
        ({"split": {"up.weight": 2}}, {"split": {"up.weight": 4}}),
    ],
)
def test_route_conflict_raises_before_load(tmp_path, save_checkpoint, saved_options, options):
    checkpoint = str(save_checkpoint(saved_options, max_steps=3))
    trainer = make_trainer(tmp_path, options)
    with pytest.raises(ValueError, match=rf"option {next(iter(options))} .*'up.weight'.*new run"):
        trainer.train(checkpoint)
    assert not trainer.optimizer.state


def test_saved_route_override_need_not_be_repeated(run_trainer, save_checkpoint):
    checkpoint = save_checkpoint({"adamw": ["up.*"], "split": {"down.weight": 2}})
    trainer = run_trainer({"split": {"down.weight": 2}}, checkpoint=checkpoint)
    assert trainer.optimizer.state[trainer.model.up.weight]["exp_avg"].any()


@pytest.mark.parametrize("has_scheduler", [False, True])
def test_explicit_lr_overrides_state_in_custom_loop(tmp_path, has_scheduler):
    args = make_trainer(tmp_path).args

    def run(lr, saved=()):
        optimizer = optimizer_for(model := Net(), args, lr=lr)
        schedulers = [lr_scheduler.CosineAnnealingLR(optimizer, 4)] if has_scheduler else []
        for component, state in zip([optimizer, *schedulers], saved):
            component.load_state_dict(state)
        train(model, optimizer, range(1))
        for scheduler in schedulers:
            scheduler.step()
        return optimizer, [component.state_dict() for component in [optimizer, *schedulers]]

    optimizer, _ = run(1e-4, run(1e-2)[1])
    expected = 5e-5 if has_scheduler else 1e-4
    for report in (optimizer.report(), copy.deepcopy(optimizer).report()):
        assert (report.lr, report.adamw_lr) == pytest.approx((expected, expected))
    if has_scheduler:
        with pytest.raises(ValueError, match="base learning rate of 0"):
            run(1e-4, run(0)[1])


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("options", [{}, {"lr": 1e-5, "tau": 0}], ids=["same", "new"])
def test_released_checkpoint_resumes(run_trainer, schedule, options):
    checkpoint = RELEASED_CHECKPOINTS / schedule
    actual = run_trainer(options, checkpoint=checkpoint, **SCHEDULES[schedule])
    expected = run_trainer({"lr": RELEASED_LR} | options, **SCHEDULES[schedule])
    assert_same_lrs(actual, expected, start=3)
    assert {int(state["step"]) for state in actual.optimizer.state.values()} == {8}
    if not options:  # not bitwise: the first three steps ran on another processor
        torch.testing.assert_close(actual.model.state_dict(), expected.model.state_dict())


def test_released_checkpoint_with_explicit_ratio_keeps_its_multiplier(run_trainer):
    options, schedule = {"adamw_lr_ratio": 1 / 25}, SCHEDULES["plateau"]
    actual = run_trainer(options, checkpoint=RELEASED_CHECKPOINTS / "plateau", **schedule)
    assert_same_lrs(actual, run_trainer({"lr": RELEASED_LR}, **schedule), start=3)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_released_sharded_checkpoint_resumes(run_trainer, tmp_path):
    """FSDP2 needs a GPU under accelerate, so a subclass makes the same calls to load the state."""
    import torch.distributed.checkpoint as dcp
    import transformers
    from torch.distributed.checkpoint import state_dict

    class Sharded(transformers.Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            optimizer = self.optimizer.optimizer
            saved = {"optimizer": state_dict.get_optimizer_state_dict(self.model, optimizer)}
            dcp.load(saved, checkpoint_id=f"{checkpoint}/optimizer_0")
            state_dict.set_optimizer_state_dict(self.model, optimizer, saved["optimizer"])
            self.lr_scheduler.load_state_dict(torch.load(f"{checkpoint}/scheduler.pt"))

    checkpoint = shutil.copytree(RELEASED_CHECKPOINTS / "linear", tmp_path / "sharded")
    saved = torch.load(checkpoint / "optimizer.pt")
    names = ["table.weight", "up.weight", "down.weight", "head.weight"]
    names += ["up.bias", "down.bias", "head.bias"]
    saved["state"] = {names[index]: state for index, state in saved["state"].items()}
    for group in saved["param_groups"]:
        group["params"] = [names[index] for index in group["params"]]
    dcp.save({"optimizer": saved}, checkpoint_id=checkpoint / "optimizer_0")

    actual = run_trainer({}, checkpoint=checkpoint, cls=Sharded, **SCHEDULES["linear"])
    expected = run_trainer({}, checkpoint=checkpoint, **SCHEDULES["linear"])
    assert_bitwise_equal(actual.model, expected.model)
    assert "lr_multipliers" in actual.optimizer.state_dict()["param_groups"][0]
