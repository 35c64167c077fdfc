"""Wrote format-1/. It must run on release 0.1.0, from the repository's root:

    python -m tests.adapters.saved.write_format_1 DIRECTORY

For each state it also writes NAME.npz, with its arrays and the parameters after one more step.
"""

import pickle
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from . import cases


def record_expected_arrays(directory, name, run):
    arrays = {f"state {key}": x for key, x in run.get_state_arrays().items()}
    run.step(cases.get_saved_step_count(name))
    np.savez(directory / f"{name}.npz", **arrays, **run.get_params())


def train_run(run, step_count=cases.STEP_COUNT):
    for step in range(step_count):
        run.step(step)
    return run


def write_distributed(rank, store_path, directory):
    dist.init_process_group("gloo", init_method=f"file://{store_path}", rank=rank, world_size=2)
    run = train_run(cases.Torch(is_sharded=True))
    dcp.save(run.get_distributed_state(), checkpoint_id=directory / "distributed")
    record_expected_arrays(directory if rank == 0 else Path(store_path).parent, "distributed", run)
    dist.barrier()


def main(directory):
    directory.mkdir()
    for name, kwargs in cases.TORCH_CASES.items():
        run = train_run(cases.Torch(**kwargs))
        torch.save((run.model.state_dict(), run.optimizer.state_dict()), directory / name)
        record_expected_arrays(directory, name, run)
    for name, run_class in [("torch-pickle", cases.Torch), ("numpy-pickle", cases.NumPy)]:
        run = train_run(run_class())
        (directory / name).write_bytes(pickle.dumps((run.model, run.optimizer)))
        record_expected_arrays(directory, name, run)
    run = train_run(cases.NumPy("float16"))
    (directory / "numpy-float16").write_bytes(pickle.dumps((run.model, run.optimizer.state_dict())))
    record_expected_arrays(directory, "numpy-float16", run)
    run = train_run(cases.Optax())
    (directory / "optax-pickle").write_bytes(pickle.dumps(jax.device_get((run.model, run.state))))
    record_expected_arrays(directory, "optax-pickle", run)
    for name, kwargs in cases.ORBAX_CASES.items():
        run = train_run(cases.Optax(**kwargs))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(directory / name, (run.model, run.state))
        record_expected_arrays(directory, name, run)
    run = train_run(cases.Torch("bfloat16"))
    dcp.save(run.get_distributed_state(), checkpoint_id=directory / "distributed-bfloat16")
    record_expected_arrays(directory, "distributed-bfloat16", run)
    with tempfile.TemporaryDirectory() as temp_directory:
        torch.multiprocessing.spawn(
            write_distributed, (f"{temp_directory}/store", directory), nprocs=2
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
