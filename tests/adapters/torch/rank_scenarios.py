"""Scenarios that every rank runs.

Usage: python -m tests.adapters.torch.rank_scenarios RANK WORLD_SIZE OUTPUT_DIRECTORY

Each scenario compares a distributed run with a single-process run, which every rank repeats.
"""

import copy
import math
import os
import sys
import warnings
from contextlib import contextmanager
from datetime import timedelta
from itertools import permutations, product
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from benchmarks.mock_backend import mock_torch_backend
from mimuon.adapters.torch import MiMuon
from mimuon.backends.torch.distributed import collectives, sharded_group
from mimuon_core import bucket_update

from ...conformance import reference
from ...forced_fallback import FORCE_FALLBACK_OPTIONS, force_norm_growth
from ...matrices import assert_close
from .small_model import Net, assert_bitwise_equal, compute_loss, train

TIMEOUT = timedelta(seconds=90)
SHAPES = {
    "uneven": (7, 6),
    "two_rows": (2, 6),
    "qkv": (12, 5),
    "conv": (5, 3, 2, 2),
    "experts": (5, 6, 4),
    "bias": (2, 3),
}
OPTIONS = FORCE_FALLBACK_OPTIONS | {
    "lr": 0.1,
    "weight_decay": 0.1,
    "momentum": 0.5,
    "fallback_rate": 0.5,
    "lr_scaling": "original",
    "layout": {"experts": "stack in out"},
    "split": {"qkv": {"sizes": (4, 1, 1), "repeat": 2}},
}


def get_full_tensor(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach()


def make_1d_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def make_2d_mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))


def make_sharder(mesh, *placements):
    return lambda x: distribute_tensor(x, mesh, placements, src_data_rank=None)


def make_gradients(step):
    torch.manual_seed(step)
    grads = {name: 0.01 * torch.randn(shape) for name, shape in SHAPES.items()}
    grads["experts"][step % 5] = 0
    return grads | ({"uneven": None} if step == 2 else {})


def run_steps(distribute, steps=range(8), modify_grads=lambda step, params: None, **options):
    """Return the parameters, by name, and the optimizer. `distribute` shards or copies a tensor."""
    params = {name: nn.Parameter(distribute(torch.ones(shape))) for name, shape in SHAPES.items()}
    optimizer = MiMuon(params.items(), **OPTIONS | options)
    for step in steps:
        for name, grad in make_gradients(step).items():
            params[name].grad = None if grad is None else distribute(grad)
        modify_grads(step, params)
        optimizer.step()
    return params, optimizer


def assert_runs_match(actual, expected):
    for (name, actual_param), expected_param in zip(actual[0].items(), expected[0].values()):
        assert_close(get_full_tensor(actual_param) - 1, expected_param.detach() - 1, 1e-4)
        moment = actual[1].state[actual_param]["exp_avg" if name == "bias" else "momentum"]
        assert getattr(moment, "placements", None) == getattr(actual_param, "placements", None)
        states = (
            actual[1].state[actual_param],
            expected[1].state.get(expected_param, actual[1].state[actual_param]),
        )
        # The stored keys of the running gradient-norm fraction and the norm-growth counter.
        assert_close(*(state["usual_share"] for state in states), 1e-4)
        assert_bitwise_equal(*(state.get("votes") for state in states))
    for row, expected_row in zip(actual[1].report().rows, expected[1].report().rows, strict=True):
        assert (row.name, row.share) == (expected_row.name, expected_row.share)
        assert (row.gap or 0) == pytest.approx(expected_row.gap or 0, rel=1e-3)


def assert_equal_on_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    assert all(other == value for other in values)


def check_placements_match_single_process():
    meshes = [(make_1d_mesh(), placement) for placement in (Shard(0), Shard(1), Replicate())]
    if dist.get_world_size() == 4:
        meshes += [(make_2d_mesh(), Replicate(), Shard(0)), (make_2d_mesh(), Shard(0), Shard(1))]
        meshes += [(make_2d_mesh()["tensor"], Shard(0)), (make_2d_mesh(), Replicate(), Replicate())]
    for options in [{}, {"tau": 0}, {"tau": math.inf}, {"nesterov": True, "check_every": 2}]:
        expected = run_steps(torch.clone, **options)
        for mesh in meshes:
            assert_runs_match(actual := run_steps(make_sharder(*mesh), **options), expected)
            assert_equal_on_all_ranks(actual[1].report())
    assert 0.3 < expected[1].report().share < 1


def check_strided_shards_match_single_process():
    """transformers shards a fused projection this way: a rank has one chunk of each section."""
    meshes = [(make_1d_mesh(), _StridedShard(axis, split_factor=2)) for axis in (0, 1)]
    if dist.get_world_size() == 4:
        meshes += [(make_2d_mesh(), Shard(1), _StridedShard(0, split_factor=3))]
    expected = run_steps(torch.clone)
    for mesh in meshes:
        params, optimizer = actual = run_steps(make_sharder(*mesh))
        assert_runs_match(actual, expected)
        optimizer.load_state_dict(expected[1].state_dict())
        for name in ("qkv", "experts"):
            momentum = optimizer.state[params[name]]["momentum"]
            assert_bitwise_equal(
                get_full_tensor(momentum), expected[1].state[expected[0][name]]["momentum"]
            )


def check_unsupported_sharding_raises():
    partial = DTensor.from_local(torch.ones(4, 4), make_1d_mesh(), [Partial()])
    with pytest.raises(ValueError, match=r"placement Partial.*Redistribute"):
        MiMuon([nn.Parameter(partial)], lr=1)
    uneven = DTensor.from_local(
        torch.ones(9, 4), make_1d_mesh(), [Shard(0)], shape=(12, 4), stride=(4, 1)
    )
    with pytest.raises(ValueError, match=r"has shape \(9, 4\), but its placements imply"):
        MiMuon([nn.Parameter(uneven)], lr=1)


def check_device_step_without_gap_test_does_not_synchronize():
    for distribute, group in [
        (make_sharder(make_1d_mesh(), Shard(0)), None),
        (torch.clone, dist.group.WORLD),
    ]:
        with mock_torch_backend("cuda") as backend:
            params, optimizer = run_steps(
                distribute, [0], process_group=group, check_every=None, tau="auto"
            )
            params["uneven"].grad = None
            optimizer.step()
            # Only the asynchronous host copies of the previous step may be read.
            backend.copy_to_host_async = lambda x: x.detach().numpy().copy().tolist
            optimizer.step()
            readers = dict.fromkeys(("tolist", "item", "__bool__"), mock.Mock(side_effect=OSError))
            with mock.patch.multiple(torch.Tensor, **readers):
                for _ in range(5):
                    optimizer.step()
        assert optimizer.state[params["two_rows"]]["step"] == 8


def check_gradient_mismatch_on_device_skips_one_step():
    def drop_grad(step, params):
        if step in (4, 6) and dist.get_rank() == 0:
            params["two_rows"].grad = None

    def negate_grad(step, params):
        if step in (4, 6) and dist.get_rank() == 1:
            params["two_rows"].grad = -params["two_rows"].grad

    for modify_grads in (drop_grad, negate_grad):
        options = {
            "modify_grads": modify_grads,
            "process_group": dist.group.WORLD,
            "ns_dtype": "float32",
        }
        with (
            mock_torch_backend("cuda"),
            pytest.warns(RuntimeWarning, match="differed between replicas"),
        ):
            actual = run_steps(torch.clone, **options)
        assert actual[1].report().skipped_steps == 1
        assert_runs_match(actual, run_steps(torch.clone, [0, 1, 2, 3, 5, 6, 7], **options))


def check_float16_newton_schulz_updates_are_sent_in_float16():
    options = {"tau": 0, "ns_dtype": "float16"}
    with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as spy:
        actual = run_steps(torch.clone, [0], process_group=dist.group.WORLD, **options)
    assert {call.args[0].dtype for call in spy.call_args_list} == {torch.float16}
    assert_equal_on_all_ranks([x.tolist() for x in actual[0].values()])
    for actual_param, expected_param in zip(
        actual[0].values(), run_steps(torch.clone, [0], **options)[0].values()
    ):
        # The tolerance allows for one extra rounding to float16.
        assert_close(actual_param.detach() - 1, expected_param.detach() - 1, 2**-10)


def check_many_bucket_groups_on_device_match_single_process():
    expected = run_steps(torch.clone, check_every=2)
    for device_type in ("cuda", "other"):
        with (
            mock_torch_backend(device_type) as backend,
            mock.patch.object(sharded_group, "_MIN_BUCKET_GROUP_BYTES", 1),
            mock.patch("mimuon_core.backend.Backend.bucket_bytes", 1),
        ):
            backend.bucket_bytes = 1
            actual = run_steps(
                make_sharder(make_1d_mesh(), Shard(1)), check_every=2, ns_dtype="float32"
            )
            assert_runs_match(actual, expected)


def check_probe_sums_param_grad_dot_over_shards():
    """Rank 0's term of Σ⟨θ, g⟩ is positive, as is the replicated bias's. The others are not."""
    world_size = dist.get_world_size()
    shard_rows, replicate = (
        make_sharder(make_1d_mesh(), Shard(0)),
        make_sharder(make_1d_mesh(), Replicate()),
    )
    for bias_grad, expected_count in [(0.9, 3), (1.1, 0)]:
        param = nn.Parameter(shard_rows(torch.ones(world_size, 4)))
        bias = nn.Parameter(replicate(torch.ones(4)))
        param.grad = shard_rows(
            torch.tensor([world_size - 2.0] + [-1.0] * (world_size - 1))[:, None].repeat(1, 4)
        )
        bias.grad = replicate(torch.full((4,), bias_grad))
        optimizer = MiMuon([param, bias], lr=1e-6)
        for _ in range(11):
            optimizer.step()
        assert optimizer.state[param]["votes"] == expected_count  # the norm-growth counter


def check_rank_local_param_leaves_norm_growth_count_equal_on_all_ranks():
    param = nn.Parameter(make_sharder(make_1d_mesh(), Shard(0))(torch.ones(4, 4)))
    local_param = nn.Parameter(torch.ones(4))
    param.grad = -torch.ones_like(param)
    local_param.grad = torch.full((4,), 100.0 if dist.get_rank() == 1 else -1.0)
    (optimizer := MiMuon([param, local_param], lr=1e-6)).step()
    assert optimizer.state[param]["votes"] == 0


def make_stage_mesh():
    """Return a 2D mesh that covers only some of the ranks."""
    shape = (2, 1, 2) if dist.get_world_size() == 4 else (dist.get_world_size(), 1, 1)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("stage", "data", "tensor"))
    return mesh["data", "tensor"]


def check_new_process_group_inherits_default_timeout():
    shard = make_sharder(make_stage_mesh(), Replicate(), Shard(0))
    with mock.patch.object(dist, "new_group", wraps=dist.new_group) as spy:
        actual = run_steps(shard, range(2))
    assert [call.args[1] for call in spy.call_args_list] == [TIMEOUT]
    assert_runs_match(actual, run_steps(torch.clone, range(2)))


def check_stage_creates_no_process_group_if_default_group_is_bound():
    """With a device bound to the default group, NCCL would wait for the other stages."""
    meshes = [(make_stage_mesh(), Replicate(), Shard(0))]
    if dist.get_world_size() == 4:  # simulate a 2D stage mesh within a larger world size
        meshes += [(make_2d_mesh(), Shard(0), Shard(1)), (make_2d_mesh(), Replicate(), Shard(0))]
    expected = run_steps(torch.clone, range(3))
    dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
    for mesh, *placements in meshes:
        shard = make_sharder(mesh, *placements)
        with (
            mock.patch.object(dist, "new_group", side_effect=AssertionError),
            mock.patch.object(collectives, "dist", wraps=dist, group=dist.group) as fake_dist,
        ):
            fake_dist.ReduceOp = dist.ReduceOp
            fake_dist.get_world_size.side_effect = lambda group=None: group.size() if group else 8
            actual = run_steps(shard, range(3))
        assert_runs_match(actual, expected)
    dist.group.WORLD.bound_device_id = None


@contextmanager
def forbid_concurrent_process_groups():
    """Fail if a collective starts while another process group has a request that is not awaited."""
    pending, used_groups = {}, set()

    def record_requests(group, requests):
        assert set(pending.values()) <= {group}
        used_groups.add(group)
        pending.update(dict.fromkeys(requests, group))
        return [SimpleNamespace(wait=lambda x=x: (pending.pop(x), x.wait())) for x in requests]

    def all_reduce(tensor, op=dist.ReduceOp.SUM, group=None, original=dist.all_reduce):
        record_requests(group, [])
        original(tensor, op, group)

    def broadcast(tensor, source_rank, group, async_op, original=dist.broadcast):
        return record_requests(group, [original(tensor, source_rank, group, async_op)])[0]

    def batch_isend_irecv(operations, original=dist.batch_isend_irecv):
        return record_requests(operations[0].group, original(operations))

    fakes = {fake.__name__: fake for fake in (all_reduce, broadcast, batch_isend_irecv)}
    with mock.patch.multiple(dist, **fakes):
        yield
    assert not pending
    assert len(used_groups) > 1


def check_process_groups_never_have_concurrent_requests():
    if dist.get_world_size() != 4:
        return
    mesh, expected = make_2d_mesh(), run_steps(torch.clone, range(2))
    for placement in (Shard(1), Replicate()):
        with (
            mock.patch.object(sharded_group, "_MIN_BUCKET_GROUP_BYTES", 1),
            mock.patch("mimuon_core.backend.Backend.bucket_bytes", 1),
            forbid_concurrent_process_groups(),
        ):
            actual = run_steps(make_sharder(mesh, Replicate(), placement), range(2))
        assert_runs_match(actual, expected)


def check_plan_mismatch_raises_on_all_ranks():
    cases = [
        (
            {"adamw": ["uneven"]},
            "'uneven'.* algorithm='mimuon' on rank 0, but algorithm='adamw' on rank 1",
        ),
        ({"layout": {"experts": "stack out in"}}, "'experts'.* layout='stack in out' on rank 0"),
        ({"split": None}, "'qkv'.* split="),
        ({"check_every": 7}, "check_every=7 on rank 1"),
        ({"ns_dtype": "float16"}, "ns_dtype=torch.float16 on rank 1"),
    ]
    for distribute, group in [
        (make_sharder(make_1d_mesh(), Shard(0)), None),
        (torch.clone, dist.group.WORLD),
    ]:
        for options, message in cases:
            with pytest.raises(ValueError, match=message):
                run_steps(
                    distribute, [0], process_group=group, **options if dist.get_rank() == 1 else {}
                )
    options = cases[0][0] if dist.get_rank() == 1 else {}
    with mock_torch_backend("cuda"), pytest.raises(ValueError, match=cases[0][1]):
        run_steps(torch.clone, [0], process_group=dist.group.WORLD, **options)


def check_param_group_edit_on_one_rank_raises_until_ranks_match():
    edits = {
        "tau=0.5 on rank 1": lambda group: group.update(tau=0.5),
        "shares 6 parameters, rank 1 5": lambda group: group.update(params=group["params"][1:]),
        "shares 6 parameters, rank 1 0": lambda group: group.update(params=[]),
        "name='uneven' on rank 0, but name='bias'": lambda group: group["params"].reverse(),
    }
    for message, edit in edits.items():
        actual, expected = (
            run_steps(make_sharder(make_1d_mesh(), Shard(0)), [0]),
            run_steps(torch.clone, [0]),
        )
        if dist.get_rank() == 1:
            edit(actual[1].param_groups[0])
        with pytest.raises(ValueError, match=message):
            actual[1].step()
        if dist.get_rank() != 1:
            edit(actual[1].param_groups[0])
        edit(expected[1].param_groups[0])
        for _, optimizer in (actual, expected):
            optimizer.step()
        assert_runs_match(actual, expected)


def check_sharded_state_loaded_on_one_rank_raises_on_all_ranks():
    shard = make_sharder(make_1d_mesh(), Shard(0))
    saved, (_, optimizer) = run_steps(shard, [0])[1].state_dict(), run_steps(shard, [])
    if dist.get_rank() == 0:
        optimizer.load_state_dict(saved)
    with pytest.raises(ValueError, match="step=1 on rank 0, but step=0 on rank 1"):
        optimizer.step()


def check_partial_gradient_missing_on_one_rank_counts_as_zero():
    mesh = make_1d_mesh()

    def make_partial(step, params):
        local_grad = make_gradients(step)["two_rows"] * (dist.get_rank() == 0)
        is_missing = dist.get_rank() == 1 and step != 1
        params["two_rows"].grad = (
            None if is_missing else DTensor.from_local(local_grad, mesh, [Partial()])
        )

    actual = run_steps(make_sharder(mesh, Replicate()), range(3), make_partial)
    assert_runs_match(actual, run_steps(torch.clone, range(3)))


def check_cpu_offload_requires_cpu_process_group_backend():
    with (
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        pytest.raises(ValueError, match="cpu:gloo,cuda:nccl"),
    ):
        run_steps(make_sharder(make_1d_mesh(), Shard(0)))


def check_replicas_divide_the_work():
    with mock.patch.object(
        bucket_update, "compute_stack_update", wraps=bucket_update.compute_stack_update
    ) as spy:
        actual = run_steps(torch.clone, [0], process_group=dist.group.WORLD)
    computed_count = torch.tensor(sum(len(call.args[3]) for call in spy.call_args_list))
    assert 0 < computed_count < 11
    dist.all_reduce(computed_count)
    assert computed_count == 11
    actual = run_steps(torch.clone, process_group=dist.group.WORLD)
    assert_runs_match(actual, run_steps(torch.clone))
    assert_equal_on_all_ranks([p.tolist() for p in actual[0].values()])


def check_sharded_experts_are_not_sent_between_ranks():
    shard = make_sharder(make_1d_mesh(), Shard(0))
    param = nn.Parameter(shard(torch.zeros(SHAPES["experts"])))
    param.grad = shard(make_gradients(0)["experts"])
    with mock.patch.object(dist, "batch_isend_irecv", side_effect=AssertionError):
        MiMuon([param], lr=1, layout={"0": "stack in out"}).step()
    assert_close(
        -get_full_tensor(param)[1], reference.orthogonalize(make_gradients(0)["experts"][1])
    )


def check_stack_with_one_matrix_per_rank_takes_fallback_step():
    shard = make_sharder(make_1d_mesh(), Shard(0))
    param = nn.Parameter(shard(torch.zeros(dist.get_world_size(), 3, 4)))
    param.grad = shard(torch.arange(12.0).view(3, 4).expand(param.shape).contiguous())
    MiMuon([param], lr=1, tau=math.inf, momentum=0, layout={"0": "stack in out"}).step()
    assert_bitwise_equal(get_full_tensor(param), -get_full_tensor(param.grad))


def check_ranks_select_same_branch_when_gap_equals_tau():
    gap = reference.compute_gap(make_gradients(0)["uneven"])
    for tau in (gap * (1 + 1e-15 * i) for i in range(-3, 4)):
        params, optimizer = run_steps(
            make_sharder(make_1d_mesh(), Shard(0)), [0], tau=tau, momentum=0, weight_decay=0, lr=1
        )
        assert_equal_on_all_ranks(optimizer.report())
        update = make_gradients(0)["uneven"]
        update = (
            (7 / 6) ** 0.5 * reference.orthogonalize(update)
            if optimizer.report().rows[0].share
            else update
        )
        assert_close(1 - get_full_tensor(params["uneven"]), update)


def check_nan_gradient_on_one_rank_skips_step_on_all_ranks():
    for name in ("two_rows", "experts", "bias"):

        def inject_nan(step, params, name=name):
            if step == 3 and dist.get_rank() == 1:
                params[name].grad.to_local().fill_(math.nan)

        with pytest.warns(RuntimeWarning, match="skipped a step"):
            actual = run_steps(make_sharder(make_1d_mesh(), Shard(0)), modify_grads=inject_nan)
        assert actual[1].report().skipped_steps == 1
        assert_runs_match(actual, run_steps(torch.clone, [0, 1, 2, 4, 5, 6, 7]))


def check_gradient_missing_on_one_rank_counts_as_zero():
    def drop_grad(step, params):
        for param in params.values() if dist.get_rank() == 0 and step == 1 else ():
            param.grad = None

    def zero_grad(step, params):
        for param in params.values() if dist.get_rank() == 0 and step == 1 else ():
            param.grad.to_local().zero_()

    def scale_grad(step, params):
        for param in params.values() if step == 1 else ():
            param.grad *= 1 - 1 / dist.get_world_size()

    dropped, zeroed = (
        run_steps(make_sharder(make_1d_mesh(), Shard(0)), modify_grads=modify_grads)
        for modify_grads in (drop_grad, zero_grad)
    )
    assert_runs_match(dropped, ({n: get_full_tensor(p) for n, p in zeroed[0].items()}, zeroed[1]))
    for distribute, group in [
        (torch.clone, dist.group.WORLD),
        (make_sharder(make_1d_mesh(), Replicate()), None),
    ]:
        replicas = run_steps(distribute, modify_grads=drop_grad, process_group=group)
        assert_runs_match(replicas, run_steps(torch.clone, modify_grads=scale_grad))
        assert_equal_on_all_ranks([get_full_tensor(p).tolist() for p in replicas[0].values()])


def check_diverged_replicas_step_independently():
    for perturb in (torch.neg, lambda g: g.flip(-1), lambda g: 1.01 * g):

        def perturb_grad(step, params, perturb=perturb):
            if step == 3 and dist.get_rank() == 1:
                params["two_rows"].grad = perturb(params["two_rows"].grad)

        expected = run_steps(torch.clone, modify_grads=perturb_grad)
        assert_runs_match(
            run_steps(torch.clone, modify_grads=perturb_grad, process_group=dist.group.WORLD),
            expected,
        )

    # The replicas remain independent after a resume, although their gradients now match.
    params, optimizer = run_steps(torch.clone, [], process_group=dist.group.WORLD)
    optimizer.load_state_dict(expected[1].state_dict())
    for run_params, run_optimizer in [(params, optimizer), expected]:
        for name, grad in make_gradients(8).items():
            run_params[name].data, run_params[name].grad = torch.ones_like(grad), grad
        run_optimizer.step()
    assert_runs_match((params, optimizer), expected)


def check_ddp_no_sync_matches_single_process():
    model, expected = nn.parallel.DistributedDataParallel(Net()), Net()
    steps = range(dist.get_rank(), dist.get_rank() + 3)
    with model.no_sync():
        train(model, MiMuon(model, lr=0.02), steps)
    train(expected, MiMuon(expected, lr=0.02), steps)
    assert_bitwise_equal(model.module, expected)


def check_bfloat16_params_match_single_process_and_resume():
    for distribute, group in [
        (make_sharder(make_1d_mesh(), Shard(0)), None),
        (torch.clone, dist.group.WORLD),
    ]:
        actual = run_steps(
            lambda x, distribute=distribute: distribute(x.bfloat16()), lr=1e-3, process_group=group
        )
        expected = run_steps(torch.Tensor.bfloat16, lr=1e-3)
        for actual_param, expected_param in zip(actual[0].values(), expected[0].values()):
            # "remainder" is the stored key of the master weight's low 16 bits.
            master_weight_bits = (
                get_full_tensor(p).float().view(torch.int32)
                + get_full_tensor(optimizer.state[p]["remainder"].int())
                for p, optimizer in [(actual_param, actual[1]), (expected_param, expected[1])]
            )
            assert_close(*(x.view(torch.float32) - 1 for x in master_weight_bits), 1e-3)
        assert_equal_on_all_ranks([get_full_tensor(p).tolist() for p in actual[0].values()])
    checkpoint_directory = OUTPUT_DIRECTORY / f"bfloat16 of {dist.get_world_size()}"
    train_with_checkpoints(range(3), save_directory=checkpoint_directory, dtype=torch.bfloat16)
    resumed = train_with_checkpoints(
        range(3, 6), load_directory=checkpoint_directory, dtype=torch.bfloat16
    )
    assert_bitwise_equal(resumed[0], train_with_checkpoints(range(6), dtype=torch.bfloat16)[0])


def check_extension_options_match_single_process():
    options = {"normuon": True, "cautious_weight_decay": True, "momentum_dtype": "bfloat16"}
    options |= {"split": OPTIONS["split"] | {"uneven": 7, "experts": 2}}
    for placement in (Shard(0), Shard(1)):
        actual = run_steps(make_sharder(make_1d_mesh(), placement), **options)
        assert_runs_match(actual, run_steps(torch.clone, **options))


def check_zero_redundancy_optimizer_resumes():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def make_model_and_optimizer():
        return (model := Net()), ZeroRedundancyOptimizer(model.parameters(), MiMuon, lr=0.02)

    (model, optimizer), (resumed_model, resumed) = (
        make_model_and_optimizer(),
        make_model_and_optimizer(),
    )
    train(model, optimizer, range(3))
    optimizer.consolidate_state_dict(0)
    saved = [optimizer.state_dict() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    resumed_model.load_state_dict(model.state_dict())
    resumed.load_state_dict(copy.deepcopy(saved[0]))  # avoid aliasing the original's tensors
    train(model, optimizer, range(3, 5))
    train(resumed_model, resumed, range(3, 5))
    assert_bitwise_equal(resumed_model, model)


def check_partial_gradient_is_summed():
    mesh = make_1d_mesh()

    def make_partial(step, params):
        local_grad = make_gradients(step)["two_rows"] * (dist.get_rank() == 0)
        params["two_rows"].grad = DTensor.from_local(local_grad, mesh, [Partial()])

    assert_runs_match(
        run_steps(make_sharder(mesh, Replicate()), modify_grads=make_partial),
        run_steps(torch.clone),
    )


def apply_fsdp(model, mesh):
    for module in (model.up, model.down, model):
        fully_shard(module, mesh=mesh)
    return model


def apply_tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def check_ddp_fsdp2_and_tensor_parallel_match_single_process():
    wrappers = [
        nn.parallel.DistributedDataParallel,
        lambda model: apply_fsdp(model, make_1d_mesh()),
    ]
    if dist.get_world_size() != 3:
        wrappers.append(lambda model: apply_tensor_parallel(model, make_1d_mesh()))
    if dist.get_world_size() == 4:
        mesh = make_2d_mesh()
        wrappers.append(lambda model: apply_fsdp(model, mesh))
        wrappers.append(
            lambda model: apply_fsdp(apply_tensor_parallel(model, mesh["tensor"]), mesh["data"])
        )
    for wrap in wrappers:
        model, expected = wrap(Net()), Net()
        optimizers = [MiMuon(m, lr=0.02, weight_decay=0.1) for m in (model, expected)]
        for pair in zip((model, expected), optimizers):
            train(*pair, range(3))
        for actual_param, expected_param, initial in zip(
            model.parameters(), expected.parameters(), Net().parameters()
        ):
            assert_close(
                get_full_tensor(actual_param) - get_full_tensor(initial),
                get_full_tensor(expected_param - initial),
                1e-3,
            )
        assert_equal_on_all_ranks([get_full_tensor(p).tolist() for p in model.parameters()])
        assert [row.name for row in optimizers[0].report().rows] == list(expected.state_dict())


def check_fsdp1_raises():
    from torch.distributed.fsdp import FullyShardedDataParallel

    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(
            Net(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        with pytest.raises(ValueError, match="FSDP2"):
            MiMuon(model, lr=0.02)


def train_with_checkpoints(steps, load_directory=None, save_directory=None, dtype=torch.float32):
    """Train a sharded model, whose `down` layer gets its first gradient at step 4."""
    model = apply_fsdp(Net().to(dtype), make_1d_mesh())
    optimizer = MiMuon(model, lr=0.02, **FORCE_FALLBACK_OPTIONS | {"check_every": 2})
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    if load_directory:
        dcp.load(state, checkpoint_id=load_directory)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    for step in steps:
        optimizer.zero_grad()
        compute_loss(model, step).backward()
        if step < 4:
            model.down.weight.grad = None
        optimizer.step()
    if save_directory:
        dcp.save(
            dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))),
            checkpoint_id=save_directory,
        )
    tensors = [
        *model.parameters(),
        *(x for state in optimizer.state_dict()["state"].values() for x in state.values()),
    ]
    assert optimizer.state[model.up.weight]["step"] == (steps or range(3)).stop
    return [get_full_tensor(x) for x in tensors], optimizer.report()


def check_checkpoint_resumes_with_any_world_size():
    """Also loads the checkpoints that were saved with other world sizes."""
    checkpoint_directory = OUTPUT_DIRECTORY / f"saved by {dist.get_world_size()}"
    saved, _ = train_with_checkpoints(range(3), save_directory=checkpoint_directory)
    if dist.get_rank() == 0:
        torch.save(saved, checkpoint_directory / "full_tensors.pt")
    dist.barrier()
    resumed, uninterrupted = (
        train_with_checkpoints(range(3, 10), load_directory=checkpoint_directory),
        train_with_checkpoints(range(10)),
    )
    assert_bitwise_equal(resumed[0], uninterrupted[0])
    assert resumed[1] == uninterrupted[1]
    for directory in sorted(OUTPUT_DIRECTORY.glob("saved by *")):
        assert_bitwise_equal(
            train_with_checkpoints(range(0), load_directory=directory)[0],
            torch.load(directory / "full_tensors.pt"),
        )
        for actual_param, expected_param in zip(
            train_with_checkpoints(range(3, 4), load_directory=directory)[0][:7],
            train_with_checkpoints(range(4))[0],
        ):
            assert_close(actual_param, expected_param, 1e-4)


def check_full_state_dict_transfers_between_sharded_and_unsharded_models():
    full_options = StateDictOptions(full_state_dict=True)
    wrappers = permutations([lambda model: apply_fsdp(model, make_1d_mesh()), lambda model: model])
    for (wrap_source, wrap_target), dtype in product(wrappers, (torch.float32, torch.bfloat16)):
        source_model, target_model = wrap_source(Net().to(dtype)), wrap_target(Net().to(dtype))
        saved, loaded = (MiMuon(model, lr=0.02) for model in (source_model, target_model))
        train(source_model, saved, range(3))
        model_state, state = get_state_dict(source_model, saved, options=full_options)
        set_state_dict(
            target_model,
            loaded,
            model_state_dict=model_state,
            optim_state_dict=state,
            options=full_options,
        )
        assert loaded.report() == saved.report()
        restored = get_state_dict(target_model, loaded, options=full_options)[1]
        torch.testing.assert_close(restored["state"], state["state"], rtol=0, atol=0)
        train(source_model, saved, [3])
        train(target_model, loaded, [3])
        if dtype == torch.float32:  # the mean of three ranks' bfloat16 gradients is rounded
            assert_close(
                get_full_tensor(target_model.up.weight),
                get_full_tensor(source_model.up.weight),
                1e-5,
            )


SCENARIOS = [
    check_placements_match_single_process,
    check_strided_shards_match_single_process,
    check_unsupported_sharding_raises,
    check_device_step_without_gap_test_does_not_synchronize,
    check_gradient_mismatch_on_device_skips_one_step,
    check_float16_newton_schulz_updates_are_sent_in_float16,
    check_many_bucket_groups_on_device_match_single_process,
    check_probe_sums_param_grad_dot_over_shards,
    check_rank_local_param_leaves_norm_growth_count_equal_on_all_ranks,
    check_new_process_group_inherits_default_timeout,
    check_stage_creates_no_process_group_if_default_group_is_bound,
    check_process_groups_never_have_concurrent_requests,
    check_plan_mismatch_raises_on_all_ranks,
    check_param_group_edit_on_one_rank_raises_until_ranks_match,
    check_sharded_state_loaded_on_one_rank_raises_on_all_ranks,
    check_partial_gradient_missing_on_one_rank_counts_as_zero,
    check_cpu_offload_requires_cpu_process_group_backend,
    check_replicas_divide_the_work,
    check_sharded_experts_are_not_sent_between_ranks,
    check_stack_with_one_matrix_per_rank_takes_fallback_step,
    check_ranks_select_same_branch_when_gap_equals_tau,
    check_nan_gradient_on_one_rank_skips_step_on_all_ranks,
    check_gradient_missing_on_one_rank_counts_as_zero,
    check_diverged_replicas_step_independently,
    check_ddp_no_sync_matches_single_process,
    check_bfloat16_params_match_single_process_and_resume,
    check_extension_options_match_single_process,
    check_zero_redundancy_optimizer_resumes,
    check_partial_gradient_is_summed,
    check_ddp_fsdp2_and_tensor_parallel_match_single_process,
    check_fsdp1_raises,
    check_checkpoint_resumes_with_any_world_size,
    check_full_state_dict_transfers_between_sharded_and_unsharded_models,
]


def main(scenarios):
    global OUTPUT_DIRECTORY
    rank, world_size, OUTPUT_DIRECTORY = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    warnings.simplefilter("ignore")
    force_norm_growth().start()
    store = dist.FileStore(str(OUTPUT_DIRECTORY / f"store {world_size}"), world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=TIMEOUT)
    for scenario in scenarios:
        print("started", scenario.__name__, flush=True)
        scenario()
        print("passed", scenario.__name__, flush=True)
    dist.barrier()
    os._exit(0)  # gloo's threads abort the process if they free a tensor while Python shuts down


if __name__ == "__main__":
    main(SCENARIOS)
