"""Wrote format-2/ on release 0.2.0, and format-3/ on 0.3.0. Run it from the repository's root:

    python -m tests.adapters.saved.write_format_2 DIRECTORY

For each state it also writes NAME.npz, with its arrays and the parameters after one more step.
"""

import pickle
import sys
import tempfile
from pathlib import Path

import flax.serialization
import jax
import orbax.checkpoint as ocp
import torch
import torch.distributed.checkpoint as dcp

from . import cases
from .write_format_1 import record_expected_arrays, train_run, write_distributed


def save_torch_state_dict(run, path):
    torch.save((run.model.state_dict(), run.optimizer.state_dict()), path)


def save_numpy_state_dict(run, path):
    path.write_bytes(pickle.dumps((run.model, run.optimizer.state_dict())))


def save_pickle(run, path):
    path.write_bytes(pickle.dumps((run.model, run.optimizer)))


def save_optax_pickle(run, path):
    path.write_bytes(pickle.dumps(jax.device_get((run.model, run.state))))


def save_flax_bytes(run, path):
    path.write_bytes(flax.serialization.to_bytes((run.model, run.state)))


def save_orbax(run, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, (run.model, run.state))


def save_distributed(run, path):
    dcp.save(run.get_distributed_state(is_flat="flat" in path.name), checkpoint_id=path)


def main(directory):
    directory.mkdir()
    runs = [
        (name, cases.Torch(**kwargs), save_torch_state_dict)
        for name, kwargs in cases.TORCH_FORMAT_2_CASES.items()
    ]
    runs += [
        (name, cases.Optax(**kwargs), save_orbax)
        for name, kwargs in cases.ORBAX_FORMAT_2_CASES.items()
    ]
    runs += [
        ("torch-pickle", cases.Torch(), save_pickle),
        ("numpy-pickle", cases.NumPy(), save_pickle),
        ("numpy-float16", cases.NumPy("float16"), save_numpy_state_dict),
        ("numpy-braking", cases.NumPy(**cases.FALLBACK_OPTIONS), save_numpy_state_dict),
        ("optax-pickle", cases.Optax(), save_optax_pickle),
        ("optax-pickle-braking", cases.Optax(**cases.FALLBACK_OPTIONS), save_optax_pickle),
        ("flax-braking", cases.Optax(**cases.FALLBACK_OPTIONS), save_flax_bytes),
        ("distributed-bfloat16", cases.Torch("bfloat16"), save_distributed),
        ("distributed-braking", cases.Torch(**cases.FALLBACK_OPTIONS), save_distributed),
        ("distributed-flat-braking", cases.Torch(**cases.FALLBACK_OPTIONS), save_distributed),
    ]
    for name, run, save in runs:
        save(train_run(run, cases.get_saved_step_count(name)), directory / name)
        record_expected_arrays(directory, name, run)
    with tempfile.TemporaryDirectory() as temp_directory:
        torch.multiprocessing.spawn(
            write_distributed, (f"{temp_directory}/store", directory), nprocs=2
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
