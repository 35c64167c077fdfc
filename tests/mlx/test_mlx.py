"""The MLX adapter on real models."""

import warnings
from functools import partial
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn, optimizers
from mlx.utils import tree_flatten, tree_unflatten

from mimuon.adapters.mlx import MiMuon
from mimuon.backends.mlx import MlxBackend

from ..adapters.saved import frameworks
from ..conformance import reference
from ..docstring_examples import assert_docstring_examples_pass
from ..forced_fallback import FORCE_FALLBACK_OPTIONS, force_norm_growth
from ..matrices import assert_close
from ..snippets import assert_manual_example_trains
from ..test_package import assert_documents_every_option


class Net(nn.Module):
    def __init__(self, dtype=mx.float32):
        super().__init__()
        mx.random.seed(0)
        self.table, self.mix = nn.Embedding(11, 8), nn.Conv1d(8, 12, 3, padding=1)
        self.top = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 11))
        self.set_dtype(dtype)

    def __call__(self, tokens):
        return self.top(self.mix(self.table(tokens)))


def compute_loss(model, tokens):
    return nn.losses.cross_entropy(model(tokens), (tokens * 3 + 1) % 11, reduction="mean")


def make_step(model, optimizer, is_compiled):
    def step(tokens):
        loss, grads = nn.value_and_grad(model, partial(compute_loss, model))(tokens)
        optimizer.update(model, grads)
        return loss

    state = [model.state, optimizer.state]
    step = mx.compile(step, inputs=state, outputs=state) if is_compiled else step

    def run_step(seed):
        loss = step(mx.random.randint(0, 11, (4, 8), key=mx.random.key(seed))).item()
        mx.eval(state)
        return loss

    return run_step


def train_model(model, optimizer, seeds, is_compiled=False):
    return list(map(make_step(model, optimizer, is_compiled), seeds))


def assert_params_close(model, expected_model, tolerance=1e-3):
    for name, expected in copy_params(expected_model).items():
        assert_close(copy_params(model)[name], expected, tolerance)


def copy_params(model):
    return {name: np.array(x.astype(mx.float32)) for name, x in tree_flatten(model.parameters())}


def get_routes(model, **options):
    """Return each non-vector parameter's matrix shape, or its route reason if it gets AdamW."""
    (optimizer := MiMuon(0.02, **options)).init(model)
    rows = [row for row in optimizer.report().rows if row.reason != "vector"]
    return {row.name: row.shape if row.route == "mimuon" else row.reason for row in rows}


def test_manual_example_trains(capsys):
    assert_manual_example_trains("mlx", capsys)


def test_docstring_examples_pass():
    assert_docstring_examples_pass("mimuon.adapters.mlx")


def test_help_documents_every_option():
    assert_documents_every_option(MiMuon)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_training_reduces_loss_and_keeps_dtype(dtype):
    losses = train_model(model := Net(dtype), optimizer := MiMuon(0.05), range(40))
    assert losses[-1] < losses[0] - 1
    assert {x.dtype for _, x in tree_flatten(model.parameters())} == {dtype}
    assert (optimizer.report().step, optimizer.report().share) == (40, 1)


def test_builtin_layers_get_expected_routes():
    expected = {"table.weight": "embedding", "mix.weight": (12, 24)}
    expected |= {"top.layers.0.weight": (16, 12), "top.layers.2.weight": "head?"}
    assert get_routes(Net()) == expected

    encoder = nn.TransformerEncoderLayer(8, 2, 12)
    assert set(get_routes(nn.TransformerEncoder(1, 8, 2, 12)).values()) == {
        (8, 8),
        (12, 8),
        (8, 12),
    }
    model = nn.Sequential(nn.Conv2d(3, 8, 5), nn.ConvTranspose2d(8, 4, 2), nn.LSTM(4, 8), encoder)
    assert list(get_routes(model).values())[:4] == [(8, 75), (4, 32), (32, 4), (32, 8)]


def test_channels_last_kernel_is_orthogonalized_with_outputs_first():
    layer = nn.Conv2d(8, 32, 3, bias=False)
    initial_weight, grad = np.array(layer.weight), mx.random.normal(layer.weight.shape)
    MiMuon(1).update(layer, {"weight": grad})
    expected = reference.orthogonalize(np.array(grad).reshape(32, 72))
    assert_close((initial_weight - np.array(layer.weight)).reshape(32, 72), expected)


@pytest.mark.parametrize("options", [{"criterion": "norm"}, {}], ids=str)
def test_compiled_step_with_schedule_matches_eager_step(options):
    results = []
    for is_compiled in (False, True):
        schedule = optimizers.linear_schedule(0.05, 0.0, 10)
        optimizer = MiMuon(schedule, momentum=0.0, **FORCE_FALLBACK_OPTIONS | options)
        with force_norm_growth():
            train_model(model := Net(), optimizer, range(8), is_compiled)
        results.append((copy_params(model), optimizer.report()))
    (eager_params, eager_report), (compiled_params, report) = results
    for name, expected in eager_params.items():
        assert_close(compiled_params[name], expected, 1e-3)
    assert 0 < report.share == eager_report.share < 1
    assert report.lr == pytest.approx(0.05 * 0.3)


@pytest.mark.parametrize(
    "get_parameters", [lambda x: x, Net.trainable_parameters], ids=["model", "dict"]
)
def test_compiled_step_after_init_keeps_its_state(get_parameters):
    options = {"layout": {"mix.weight": "out in in"}}  # a dict carries no layer types
    train_model(expected_model := Net(), MiMuon(0.02, **options), range(4))
    model, optimizer = Net(), MiMuon(0.02, **options)
    optimizer.init(get_parameters(model))
    train_model(model, optimizer, range(4), is_compiled=True)
    assert optimizer.report().step == 4
    assert_params_close(model, expected_model)


def test_compiled_step_after_eager_step_trains_with_batch_in_closure():
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
    optimizer, state = MiMuon(0.02), [model.state]
    state.append(optimizer.state)

    def step(x, y):
        loss, grads = nn.value_and_grad(model, lambda: (model(x) - y).square().mean())()
        optimizer.update(model, grads)
        return loss

    batch = mx.random.normal((4, 8)), mx.random.normal((4, 1))
    first_loss, compiled_step = step(*batch), mx.compile(step, inputs=state, outputs=state)
    assert [compiled_step(*batch).item() for _ in range(4)][-1] < first_loss.item()
    assert optimizer.report().step == 5


@pytest.mark.parametrize("is_compiled", [False, True])
def test_default_falls_back_and_needs_eigensolver_only_when_eager(is_compiled):
    param, optimizer = mx.random.normal((4, 6), key=mx.random.key(0)), MiMuon(0.05, momentum=0.0)

    def step(scale):
        optimizer.apply_gradients({"w": -scale * param}, {"w": param})

    step = (
        mx.compile(step, inputs=optimizer.state, outputs=optimizer.state) if is_compiled else step
    )
    with mock.patch.object(mx, "stream", wraps=mx.stream) as solver_stream:
        for scale in [0.1] * 70 + [1e-5] * 10:
            step(mx.array(scale))
    report = optimizer.report()
    assert solver_stream.call_count == (0 if is_compiled else 1)
    assert report.rows[0].plain_steps == 8
    assert ("criterion='norm'" in report.note) == is_compiled


def test_assigned_options_apply_to_compiled_step_and_are_saved():
    assignments = [
        {"weight_decay": 2.0, "momentum": 0.5},
        {"weight_decay": 0.0, "ns_steps": 2},
        {"ns_steps": 1},
        {"learning_rate": optimizers.linear_schedule(0.2, 0.0, 10)},
        {"learning_rate": 0.1},
    ]
    models = []
    for is_compiled in (False, True):
        model, optimizer = Net(), MiMuon(0.05)
        optimizer.init(model)
        run_step = make_step(model, optimizer, is_compiled)
        for seed, assignment in enumerate([{}, *assignments]):
            for name, value in assignment.items():
                setattr(optimizer, name, value)
            run_step(seed)
        models.append(model)
    assert_params_close(*models)

    resumed = MiMuon(0.05)
    resumed.state = dict(optimizer.state)
    assert (resumed.momentum, resumed.weight_decay, resumed.ns_steps) == (0.5, 0, 1)
    with pytest.raises(ValueError, match="normuon cannot change"):
        resumed.normuon = True


@pytest.mark.parametrize("is_compiled", [False, True])
def test_momentum_and_weight_decay_follow_schedules(is_compiled):
    schedules = {
        "momentum": optimizers.linear_schedule(0.0, 0.75, 3),
        "weight_decay": optimizers.linear_schedule(3.0, 0.0, 3),
    }
    train_model(model := Net(), MiMuon(0.05, **schedules), range(3), is_compiled)
    expected_model, optimizer = Net(), MiMuon(0.05)
    for step in range(3):
        optimizer.momentum, optimizer.weight_decay = 0.25 * step, 3.0 - step
        train_model(expected_model, optimizer, [step])
    assert_params_close(model, expected_model)


def test_gap_is_computed_on_cpu_stream():
    with (
        mock.patch.object(mx, "default_device", return_value=mx.Device(mx.gpu)),
        mock.patch.object(mx, "stream", wraps=mx.stream) as stream,
    ):
        assert not MlxBackend().has_float64
        train_model(Net(), optimizer := MiMuon(0.02, check_every=1), range(1))
    assert {call.args for call in stream.call_args_list} == {(mx.cpu,)}
    assert optimizer.report().rows[1].gap > 0


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_training_resumes_exactly_from_safetensors(tmp_path, dtype):
    def make_optimizer():
        return MiMuon(optimizers.cosine_decay(0.05, 10), check_every=2)

    train_model(model := Net(dtype), optimizer := make_optimizer(), range(3))
    model.save_weights(str(tmp_path / "model.safetensors"))
    mx.save_safetensors(tmp_path / "state", dict(tree_flatten(optimizer.state)))
    train_model(model, optimizer, range(3, 6))

    resumed_model, resumed = (
        Net(dtype).load_weights(str(tmp_path / "model.safetensors")),
        make_optimizer(),
    )
    resumed.state = tree_unflatten(mx.load(tmp_path / "state.safetensors"))
    train_model(resumed_model, resumed, range(3, 6))
    np.testing.assert_equal(copy_params(resumed_model), copy_params(model))
    assert resumed.report() == optimizer.report()


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf])
def test_nonfinite_gradient_skips_step(is_compiled, nonfinite_value):
    model, optimizer = Net(), MiMuon(0.02, criterion="norm")
    grads = nn.value_and_grad(model, partial(compute_loss, model))(mx.ones((2, 4), mx.int32))[1]
    optimizer.update(model, grads)
    state, update = [model.state, optimizer.state], partial(optimizer.update, model)
    update = mx.compile(update, inputs=state, outputs=state) if is_compiled else update
    snapshot = copy_params(model), {key: np.array(x) for key, x in optimizer.state.items()}

    grads["mix"]["weight"][3, 1, 2] = nonfinite_value
    with warnings.catch_warnings(action="ignore"):
        update(grads)
    np.testing.assert_equal(copy_params(model), snapshot[0])
    changed_keys = [
        key for key, x in optimizer.state.items() if not np.array_equal(x, snapshot[1][key])
    ]
    assert sorted(changed_keys) == ["skipped_steps", "step"]
    assert optimizer.report().skipped_steps == 1


def test_newly_frozen_layer_is_not_updated_and_unfrozen_layer_is_rejected():
    model, optimizer = Net(), MiMuon(0.02, weight_decay=0.1)
    model.table.freeze()
    train_model(model, optimizer, range(2))
    snapshot = copy_params(model)
    model.mix.freeze()
    train_model(model, optimizer, range(2))
    assert np.array_equal(copy_params(model)["mix.weight"], snapshot["mix.weight"])
    model.unfreeze()
    with pytest.raises(ValueError, match=r"'table\.weight'.*make a new optimizer"):
        train_model(model, optimizer, range(1))


def test_alternating_param_subsets_train_after_init():
    model, optimizer = Net(), MiMuon(0.02)
    optimizer.init(model)
    grads = nn.value_and_grad(model, partial(compute_loss, model))(mx.ones((2, 4), mx.int32))[1]
    for name in ("mix", "top", "mix"):
        optimizer.update(model, {name: grads[name]})
    rows = [row for row in optimizer.report().rows if row.route == "mimuon"]
    assert [row.orthogonalized_steps for row in rows] == [2, 1]


def test_incompatible_state_is_rejected():
    train_model(Net(), optimizer := MiMuon(0.02), range(1))
    train_model(Net(), adam := optimizers.Adam(0.02), range(1))
    for state, message in [
        (adam.state, "not saved by MiMuon"),
        (optimizer.state | {"format_version": mx.array(9)}, "Upgrade"),
        (optimizer.state | {"momentum_1": None}, "has no 'momentum_1'"),
    ]:
        with pytest.raises(ValueError, match=message):
            MiMuon(0.02).state = state
    with pytest.raises(ValueError, match=r"does not fit the bfloat16 parameter"):
        train_model(Net(mx.bfloat16), optimizer, range(1))


def test_state_saved_before_first_step_loads():
    (optimizer := MiMuon(0.5)).state = MiMuon(0.02).state
    train_model(Net(), optimizer, range(1))
    assert optimizer.report().lr == pytest.approx(0.02)


def test_checkpoints_from_each_release_resume_as_recorded():
    frameworks.assert_resumes_as_recorded(frameworks.Mlx)
