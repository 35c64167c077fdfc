"""Runs as one of two processes, each with two devices. Arguments: PROCESS_ID PORT DIRECTORY"""

import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from mimuon.adapters.optax import mimuon, report

from ...matrices import assert_close, make_gaussian_arrays

SHAPES = {"experts": (8, 12, 20), "rows": (16, 12), "bias": (16,)}

process_id, port, directory = sys.argv[1:]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, int(process_id), coordinator_bind_address=address)
transform = mimuon(0.1, layout={"experts": "stack in out"}, check_every=2, normuon=True)
update = jax.jit(transform.update)
unsharded_params = make_gaussian_arrays(np.random.default_rng(0), SHAPES)


def run_steps(state, params, step_count):
    for _ in range(step_count):
        updates, state = update(params, state, params)
    return updates, state


expected, expected_state = run_steps(transform.init(unsharded_params), unsharded_params, 3)
for axis_type in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,))
    params = jax.device_put(unsharded_params, NamedSharding(mesh, P("x")))
    initial_state = transform.init(params)
    assert len(report(initial_state).rows) == 10

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{directory}/initial {axis_type.name}", initial_state)
        checkpointer.save(
            path := f"{directory}/{axis_type.name}", run_steps(initial_state, params, 2)[1]
        )
        checkpointer.wait_until_finished()
        updates, state = run_steps(checkpointer.restore(path, initial_state), params, 1)

    jax.tree.map(assert_close, process_allgather(updates, tiled=True), expected)
    gaps = [[row.gap or 0 for row in report(x).rows] for x in (state, expected_state)]
    np.testing.assert_allclose(*gaps, rtol=1e-4)
    assert min(gaps[0][1:]) > 0
