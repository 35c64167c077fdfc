"""States saved by earlier releases must load completely. Never rewrite the files in saved/."""

import json
import pickle
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mimuon.adapters.serialization import FORMAT_VERSION

from .. import fake_cupy
from ..drivers import DRIVERS
from ..matrices import assert_close, make_zero_arrays
from .saved import cases

SAVED_DIRECTORY = Path(__file__).parent / "saved"


def parametrize_saved_states(*patterns):
    """Run a test on each saved state, of any format, whose name matches one of `patterns`."""
    recordings = [
        path for pattern in patterns for path in SAVED_DIRECTORY.glob(f"format-?/{pattern}.npz")
    ]
    assert recordings
    paths = sorted(path.with_suffix("") for path in recordings)
    return pytest.mark.parametrize(
        "path", paths, ids=lambda path: str(path.relative_to(SAVED_DIRECTORY))
    )


def expect_error_if_legacy(path, error, hint):
    is_current = path.parent.name == f"format-{FORMAT_VERSION}"
    return nullcontext() if is_current else pytest.raises(error, match=hint)


def normalize_key(key):
    """Map an array's key to a form that is the same in all formats.

    In optax, one field and the routes were renamed, and a second moment may now be paired with a
    compensation buffer.
    """
    if key.startswith(".") and ".routes[" in key:
        return key.partition(".routes[")[0]
    return key.replace(".tracker.credit", ".tracker.norm_limit").removesuffix(".moment")


def assert_restored_and_resumes(run, path):
    """Check that all saved arrays are restored bitwise, and that the next step is as recorded."""
    # With a newly initialized compensation buffer, a bfloat16 parameter may differ by one ulp.
    tolerance = 2**-7 if "bfloat16" in path.name and path.parent.name == "format-1" else 1e-5
    recorded = dict(np.load(f"{path}.npz"))
    arrays = {normalize_key(key): x for key, x in run.get_state_arrays().items()}
    for key in recorded.keys() - cases.SHAPES.keys():
        np.testing.assert_array_equal(
            arrays[normalize_key(key.removeprefix("state "))], recorded[key], key
        )
    step_count = cases.get_saved_step_count(path.name)
    run.step(step_count)
    for key, param in run.get_params().items():
        assert_close(param, recorded[key], tolerance)
    if "braking" in path.name:
        before = [row.orthogonalized_steps for row in run.report().rows]
        # These steps include a gap test, and the step at which the first retry would be due.
        for step in range(step_count + 1, step_count + 45):
            run.step(step)
        assert [row.orthogonalized_steps for row in run.report().rows] == before
        assert "the training data is fitted" in run.report().note


@parametrize_saved_states(*cases.TORCH_FORMAT_2_CASES)
def test_torch_state_dict_resumes(path):
    import torch

    run = cases.Torch(**cases.TORCH_FORMAT_2_CASES[path.name])
    for target, state in zip((run.model, run.optimizer), torch.load(path)):
        target.load_state_dict(state)
    assert_restored_and_resumes(run, path)


@parametrize_saved_states("torch-pickle", "numpy-pickle")
def test_pickled_optimizer_resumes(path):
    run = cases.Torch() if "torch" in path.name else cases.NumPy()
    run.model, run.optimizer = pickle.loads(path.read_bytes())
    assert 0 < run.report().share < 1
    assert_restored_and_resumes(run, path)


@parametrize_saved_states("cupy-pickle")
def test_pickled_cupy_optimizer_resumes(path, monkeypatch):
    # The pickle holds `tests.stand_ins.Array`, the former class path of `FakeCupyArray`.
    legacy_module = SimpleNamespace(Array=fake_cupy.FakeCupyArray)
    monkeypatch.setitem(sys.modules, "tests.stand_ins", legacy_module)
    with fake_cupy.mock_cupy():
        run = cases.CuPy()
        run.model, run.optimizer = pickle.loads(path.read_bytes())
        assert_restored_and_resumes(run, path)


@parametrize_saved_states("numpy-float16", "numpy-braking")
def test_numpy_state_dict_resumes(path):
    run = cases.NumPy("float16" if "float16" in path.name else "float32")
    params, state = pickle.loads(path.read_bytes())
    for name, param in params.items():
        run.model[name][...] = param
    run.optimizer.load_state_dict(state)
    assert_restored_and_resumes(run, path)


@parametrize_saved_states("optax-pickle*")
def test_pickled_optax_state_resumes(path):
    import jax

    dtype = path.name.rpartition("-")[2] if "float16" in path.name else "float32"
    run = cases.Optax(dtype, **cases.FALLBACK_OPTIONS if "braking" in path.name else {})
    structure = jax.tree.structure(run.state)
    run.model, run.state = pickle.loads(path.read_bytes())
    assert jax.tree.structure(run.state) == structure  # as scan and apply_if_finite need
    assert_restored_and_resumes(run, path)


@parametrize_saved_states("orbax*")
def test_orbax_checkpoint_resumes(path):
    import jax
    import orbax.checkpoint as ocp

    from mimuon.adapters.optax import restore_older

    run = cases.Optax(**cases.ORBAX_FORMAT_2_CASES[path.name])
    target = run.model, run.state
    with ocp.StandardCheckpointer() as checkpointer:
        with expect_error_if_legacy(path, ValueError, "restore_older"):
            checkpointer.restore(path, target)
        run.model, run.state = restore_older(target, partial(checkpointer.restore, path))
    assert jax.tree.structure((run.model, run.state)) == jax.tree.structure(target)
    assert_restored_and_resumes(run, path)


@parametrize_saved_states("flax*")
def test_flax_serialized_state_resumes(path):
    from flax.serialization import from_bytes

    from mimuon.adapters.optax import restore_older

    run = cases.Optax(**cases.FALLBACK_OPTIONS)
    restore = partial(from_bytes, encoded_bytes=path.read_bytes())
    with expect_error_if_legacy(path, ValueError, "restore_older"):
        restore((run.model, run.state))
    run.model, run.state = restore_older((run.model, run.state), restore)
    assert_restored_and_resumes(run, path)


def test_restore_older_loads_current_format_and_propagates_errors(tmp_path):
    import jax
    import orbax.checkpoint as ocp

    from mimuon.adapters.optax import restore_older

    run = cases.Optax("bfloat16", is_injected=True)
    new_run = cases.Optax("bfloat16", is_injected=True)
    run.step(0)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "new", run.state)
        checkpointer.wait_until_finished()
        state = restore_older(new_run.state, partial(checkpointer.restore, tmp_path / "new"))
        with pytest.raises(FileNotFoundError):
            restore_older(new_run.state, partial(checkpointer.restore, tmp_path / "absent"))
    jax.tree.map(np.testing.assert_array_equal, state, run.state)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@parametrize_saved_states("distributed*")
def test_distributed_checkpoint_resumes(path):
    """The checkpoints named "distributed", with no suffix, were saved by two ranks."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import set_state_dict

    run = cases.Torch("bfloat16" if "bfloat16" in path.name else "float32")
    state = run.get_distributed_state(is_flat="flat" in path.name)
    with expect_error_if_legacy(path, dcp.CheckpointException, "allow_partial_load=True"):
        dcp.load(state, checkpoint_id=path)
    dcp.load(state, checkpoint_id=path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_state_dict(
        run.model,
        run.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
    )
    assert_restored_and_resumes(run, path)


@pytest.mark.parametrize("name", ["numpy", "torch", "optax"])
def test_format_1_state_with_auto_tau_resumes(name):
    """The driver saved the state after six steps. format-1.json has that release's values."""
    shapes = cases.SHAPES | {"embed": (3, 2)}
    options = {key: cases.OPTIONS[key] for key in ("layout", "split", "check_every", "momentum")}
    harness = DRIVERS[name](make_zero_arrays(shapes), lr=0.1, **options)
    harness.load_state((SAVED_DIRECTORY / f"{name}-format-1").read_bytes())
    for param_name, recorded in json.loads((SAVED_DIRECTORY / "format-1.json").read_text())[
        name
    ].items():
        np.testing.assert_equal(
            {key: harness.get_state(param_name)[key] for key in recorded}, recorded
        )
    before = sum(row.orthogonalized_steps for row in harness.report().rows)
    for step in range(3):
        harness.step(cases.make_gradients(step) | {"embed": np.ones((3, 2))})
    assert sum(row.orthogonalized_steps for row in harness.report().rows) == before + 3 * 4
    assert all(np.isfinite(param).all() and param.any() for param in harness.get_params().values())


def test_injected_option_missing_from_checkpoint_gets_default():
    from flax.serialization import from_bytes, to_bytes

    from mimuon.adapters.optax import restore_older

    run, new_run = cases.Optax(is_injected=True), cases.Optax(is_injected=True)
    run.step(0)
    hyperparams = {name: x for name, x in run.state.hyperparams.items() if name != "tau_ratio"}
    saved = to_bytes(run.state._replace(hyperparams=hyperparams))
    state = restore_older(new_run.state, partial(from_bytes, encoded_bytes=saved))
    assert state.hyperparams["tau_ratio"] == np.float32(0.005)
    assert state.inner_state.count == 1


@parametrize_saved_states("orbax-bfloat16")
def test_restored_compensation_has_uniform_distribution_with_abstract_target(path):
    import jax
    import orbax.checkpoint as ocp

    from mimuon.adapters.optax import restore_older

    run = cases.Optax("bfloat16")
    target = jax.tree.map(ocp.utils.to_shape_dtype_struct, (run.model, run.state))
    with ocp.StandardCheckpointer() as checkpointer:
        _, state = restore_older(target, partial(checkpointer.restore, path))
    compensations = [x.ravel() for x in jax.tree.leaves(state.second_moment) if x.dtype == np.int16]
    assert np.concatenate(compensations).std() == pytest.approx(2**16 / 12**0.5, rel=0.15)
