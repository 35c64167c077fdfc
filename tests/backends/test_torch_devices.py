"""The accelerator backends, run on a CPU: their results, and when they read from the device."""

import copy
import math
import weakref
from contextlib import nullcontext
from itertools import cycle
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks import work
from benchmarks.mock_backend import mock_torch_backend
from mimuon.adapters.torch import MiMuon, plan_cache
from mimuon.adapters.torch import options as group_options
from mimuon.backends.torch import AcceleratorBackend, CpuBackend, base
from mimuon.backends.torch.distributed.communicator import DistributedCommunicator
from mimuon_core import Backend, Options
from mimuon_core.linalg.variants import choose_variant

from ..adapters.torch.small_model import (
    Net,
    assert_bitwise_equal,
    compute_loss,
    make_trained_model,
    train,
)
from ..conformance import reference
from ..matrices import assert_close, make_matrix_with_spectrum

parametrize_device_type = pytest.mark.parametrize("device_type", ["cuda", "other"])


@parametrize_device_type
def test_default_step_runs_no_solver_and_no_sync_before_memorization(device_type):
    class ForbidSolverAndSync(work.WorkCounter):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert not op.overloadpacket.__name__.startswith(("_linalg", "_local_scalar_dense"))
            return super().__torch_dispatch__(op, types, args, kwargs)

    model = Net()
    with mock_torch_backend(device_type):
        optimizer = MiMuon(model, lr=0.02, weight_decay=0.1)
        for step in range(75):
            model.zero_grad()
            compute_loss(model, step).backward()
            with ForbidSolverAndSync():
                optimizer.step()
    assert optimizer.report().inflating


@pytest.mark.parametrize("device_type", [None, "cuda", "other"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("adamw", [[], ["*"]])
def test_step_is_independent_of_memory_layout(device_type, dtype, adamw):
    layouts = {
        "contiguous": torch.clone,
        "channels last": lambda x: x.to(memory_format=torch.channels_last),
        "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    }

    def run_steps(param_layout, grad_layout):
        torch.manual_seed(0)
        shapes = [(6, 4, 3, 3), (6, 4, 3, 3), (5, 2, 2, 2)]
        params = [nn.Parameter(layouts[param_layout](torch.randn(s).to(dtype))) for s in shapes]
        optimizer = MiMuon(params, lr=0.5, adamw=adamw, ns_dtype="float32", weight_decay=0.1)
        for _ in range(3):
            for param in params:
                param.grad = layouts[grad_layout](torch.randn(param.shape).to(dtype))
            optimizer.step()
        return params

    with mock_torch_backend(device_type) if device_type else torch.enable_grad():
        expected = run_steps("contiguous", "contiguous")
        for pair in [
            ("channels last",) * 2,
            ("channels last", "contiguous"),
            ("strided", "channels last"),
        ]:
            torch.testing.assert_close(run_steps(*pair), expected)


@parametrize_device_type
@pytest.mark.parametrize(
    "value",
    [torch.tensor([0.5]), torch.tensor(0.5).double(), torch.tensor(0.5).bfloat16()],
    ids=str,
)
def test_device_tensor_lr_and_momentum_match_floats(device_type, value, monkeypatch):
    options = {"weight_decay": 0.1, "adamw_weight_decay": 0.1, "ns_dtype": "float32"}
    with mock_torch_backend(device_type):
        expected_model, expected_optimizer = make_trained_model(2, lr=0.5, momentum=0.5, **options)
        monkeypatch.setattr(group_options, "_is_on_device", torch.is_tensor)
        model, optimizer = make_trained_model(
            2, lr=(lr := value.clone()), momentum=value, **options
        )
        lr /= 4
        expected_optimizer.param_groups[0]["lr"] /= 4
        for pair in ((model, optimizer), (expected_model, expected_optimizer)):
            train(*pair, [2])
    for actual, expected in zip(model.parameters(), expected_model.parameters()):
        assert_close(actual.detach(), expected.detach())


@pytest.mark.parametrize("adamw", [[], ["*"]])
def test_fused_step_increments_autograd_version(adamw):
    param = nn.Parameter(torch.ones(4, 6))
    (loss := param.square().sum()).backward(retain_graph=True)
    with mock_torch_backend("cuda"):
        MiMuon([param], lr=0.02, adamw=adamw).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_matrix_without_gradient_causes_no_gap_test():
    params = [nn.Parameter(torch.ones(4, 6)) for _ in range(2)]
    params[0].grad = torch.eye(4, 6)
    with mock_torch_backend("cuda") as backend:
        (optimizer := MiMuon(params, lr=0.02, check_every=10)).step()
        with mock.patch.object(backend, "cond", wraps=backend.cond) as cond:
            optimizer.step()
    assert optimizer.report().step == 2
    cond.assert_not_called()  # it would synchronize with the device


def test_multi_element_lr_is_rejected():
    with pytest.raises(ValueError, match=r"lr must be one number.*\(2,\)"):
        MiMuon(Net().to("meta"), lr=torch.ones(2, device="meta"))


def test_device_without_float64_gets_no_float64_tensors():
    """Meta tensors have no values, so only the copies to the host can be checked."""
    copied_shapes = []

    class ForbidDeviceFloat64(work.WorkCounter):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if (
                op is torch.ops.aten._to_copy.default
                and args[0].is_meta
                and kwargs.get("device") == torch.device("cpu")
            ):
                copied_shapes.append(tuple(args[0].shape))
                return torch.rand(args[0].shape)
            result = super().__torch_dispatch__(op, types, args, kwargs)
            assert not any(
                x.is_meta and x.dtype == torch.float64 for x in work.flatten_tensors(result)
            )
            return result

    model = Net().to("meta")
    with work.mock_device_state("other", is_gap_test_pending=True), ForbidDeviceFloat64():
        train(model, MiMuon(model, lr=0.02), [0])
    assert [shape for shape in copied_shapes if len(shape) == 3] == [(2, 20, 8)]
    with mock_torch_backend("other"), pytest.raises(ValueError, match="lacks float64"):
        MiMuon(Net(), lr=0.02, ns_dtype="float64")


@pytest.mark.parametrize(
    ("device_type", "has_fp64"), [("mps", False), ("xla", False), ("xpu", False), ("xpu", True)]
)
def test_accelerator_backend_is_not_host_and_detects_float64(device_type, has_fp64):
    properties = SimpleNamespace(has_fp64=has_fp64)
    with mock.patch.object(torch.xpu, "get_device_properties", return_value=properties):
        backend = AcceleratorBackend(torch.device(device_type))
    assert (backend.on_host, backend.has_float64) == (False, has_fp64)


@parametrize_device_type
def test_host_state_is_read_with_one_step_delay(device_type):
    delays = []

    class Event:
        def record(self):
            self.step = len(delays)

        def query(self):
            return True

        def synchronize(self):
            delays[-1].append(len(delays) - self.step)

    with mock_torch_backend(device_type), mock.patch.object(torch.cpu, "Event", Event):
        optimizer = MiMuon(model := Net(), lr=0.02)
        for step in range(4):
            delays.append([])
            train(model, optimizer, [step])
    # The first step reads its initial state without delay.
    assert delays == [[0] * 4] + [[1] * 5] * 3


@pytest.mark.parametrize(
    ("architecture", "is_accurate"), [("gfx90a:sramecc+:xnack-", True), ("other", False)]
)
def test_only_mi200_default_dtype_is_accurate_when_subnormals_are_flushed(
    architecture, is_accurate, monkeypatch
):
    """An MI200's matmuls flush subnormals to zero, which its default, bfloat16, tolerates."""

    def flush_subnormals(x):
        return x.where(x.abs() >= torch.finfo(x.dtype).smallest_normal, 0)

    def matmul(self, a, b):
        return flush_subnormals(
            (flush_subnormals(a).float() @ flush_subnormals(b).float()).to(a.dtype)
        )

    monkeypatch.setattr(base.TorchBackend, "matmul", matmul)
    monkeypatch.setattr(
        base.TorchBackend, "evaluate_matrix_polynomial", Backend.evaluate_matrix_polynomial
    )
    grad = make_matrix_with_spectrum(
        np.random.default_rng(0), (384, 1536), 1 / np.arange(1, 385) ** 1.1
    )
    param = nn.Parameter(torch.zeros(grad.shape))
    param.grad = torch.tensor(grad)
    with mock_torch_backend("cuda", gcnArchName=architecture):
        MiMuon([param], lr=1, tau=0).step()
    expected = reference.orthogonalize(grad)
    error = np.linalg.norm(param.detach().numpy() + expected) / np.linalg.norm(expected)
    assert (error < 0.1) == is_accurate, error


def test_solver_batches_stay_within_cusolver_limit():
    values = torch.rand(23_000, 2, dtype=torch.float64).sort().values
    with (
        mock_torch_backend("cuda") as backend,
        mock.patch.object(backend.xp.linalg, "eigvalsh", wraps=torch.linalg.eigvalsh) as spy,
    ):
        assert_bitwise_equal(backend.eigh(values.diag_embed(), compute_vectors=False)[0], values)
    assert [len(call.args[0]) for call in spy.call_args_list] == [8192, 8192, 6616]


@pytest.mark.parametrize("magnitude", [0, 1e-42, 1, 1e37])
def test_large_matrix_is_normalized_in_one_pass_at_any_magnitude(magnitude):
    with mock_torch_backend("cuda") as backend:
        normalized, norm, *_ = backend.normalize(
            torch.full((2, 256, 256), float(magnitude)), torch.float16
        )
    assert (normalized == (magnitude > 0) / 256).all()
    assert norm.tolist() == pytest.approx(
        [256 * magnitude if magnitude < 1e37 else math.inf] * 2, rel=1e-3, abs=0
    )


def test_cpu_backend_works_without_private_torch_functions(monkeypatch):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse4a": True}, raising=False)
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    x = torch.ones(1, 256, 256)
    assert (CpuBackend(torch.device("cpu")).matmul(x, x) == 256).all()


@parametrize_device_type
@pytest.mark.parametrize("is_on_device", [False, True])
def test_skipped_step_writes_nothing_with_options_on_host_or_device(
    device_type, is_on_device, monkeypatch
):
    monkeypatch.setattr(group_options, "_is_on_device", torch.is_tensor)
    lr, momentum = map(torch.tensor if is_on_device else float, (0.1, 0.9))
    with mock_torch_backend(device_type):
        model, optimizer = make_trained_model(
            1, lr=lr, momentum=momentum, weight_decay=0.1, adamw_weight_decay=0.1
        )
        expected = copy.deepcopy((model, list(optimizer.state.values())))
        for param, value in zip(model.parameters(), cycle([math.nan, math.inf])):
            param.grad.fill_(value)
        optimizer.step()
    assert_bitwise_equal(model, expected[0])
    assert_bitwise_equal(list(optimizer.state.values()), expected[1])


@pytest.mark.parametrize(("precision", "max_segment_length"), [("ieee", 3), ("tf32", 1)])
def test_tf32_limits_newton_schulz_segments_to_one_step(precision, max_segment_length, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision=precision))
    with mock_torch_backend("cuda") as backend:
        variant = choose_variant(
            backend, Options(1.0, ns_dtype="float32"), (64, 1024), torch.float32
        )
    assert max(map(len, variant.segments)) == max_segment_length


def test_strong_weight_decay_keeps_precision_on_cuda():
    param = nn.Parameter(torch.linspace(1, 2, 100).view(10, 10))
    param.grad, expected = torch.zeros(10, 10), 1e-5 * param.detach().double()
    with mock_torch_backend("cuda"):
        MiMuon([param], lr=1.0, weight_decay=1 - 1e-5).step()
    torch.testing.assert_close(param.detach().double(), expected, rtol=2e-7, atol=0)


def test_host_state_is_invalidated_by_graph_capture():
    """Graph replays change the state without the host's knowledge. Here a gap test becomes due."""
    param = nn.Parameter(torch.zeros(4, 6))
    param.grad = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    with mock_torch_backend("cuda") as backend:
        optimizer = MiMuon([param], lr=0.02, tau=1e-9, check_every=100)
        optimizer.step()
        with mock.patch.object(backend, "is_capturing", True):
            optimizer.step()
        optimizer.state[param]["step"].fill_(100)
        first_gap = optimizer.report().rows[0].gap
        optimizer.step()
    assert optimizer.report().rows[0].gap > 2 * first_gap


@pytest.mark.parametrize("name", ["matrix", "stack", "bias"])
def test_nan_is_detected_when_max_does_not_propagate_it(name, monkeypatch):
    """`max` drops NaN on MPS and on XLA's CPU device."""
    shapes = {"no_grad": (3, 4), "matrix": (4, 6), "stack": (2, 4, 6), "bias": (6,)}
    params = {key: nn.Parameter(torch.ones(shape)) for key, shape in shapes.items()}
    for key in shapes.keys() - {"no_grad"}:
        params[key].grad = torch.ones(shapes[key])
    params[name].grad.view(-1)[3] = math.nan
    with mock_torch_backend("other") as backend:
        matrix_abs_max, array_abs_max = (
            backend._compute_matrix_abs_max,
            backend._compute_array_abs_max,
        )
        monkeypatch.setattr(
            backend, "_compute_matrix_abs_max", lambda x: matrix_abs_max(x.nan_to_num())
        )
        monkeypatch.setattr(
            backend,
            "_compute_array_abs_max",
            lambda arrays, dtype: array_abs_max([x.nan_to_num() for x in arrays], dtype),
        )
        optimizer = MiMuon(params.items(), lr=0.02, layout={"stack": "stack out in"})
        optimizer.step()
        with pytest.warns(RuntimeWarning, match=rf"skipped.*\(in '{name}'\)"):
            optimizer.report()
    assert all((param == 1).all() for param in params.values())


def test_host_copy_stays_alive_until_it_completes():
    event = SimpleNamespace(record=lambda: None, query=lambda: False)
    with (
        mock_torch_backend("other") as backend,
        mock.patch.object(torch.cpu, "Event", return_value=event),
    ):
        backend.copy_to_host_async(torch.zeros(2))
        first_copy = weakref.ref(backend._in_flight[0][0])
        backend.copy_to_host_async(torch.zeros(2))
        assert first_copy() is not None
        event.query = lambda: True
        backend.copy_to_host_async(torch.zeros(2))
        assert first_copy() is None


@pytest.mark.parametrize("device_type", [None, "cuda"])
@pytest.mark.parametrize("name", ["_fused_sgd_", "_fused_adamw_"])
def test_step_works_without_fused_kernels(device_type, name, monkeypatch):
    options = {"weight_decay": 0.1, "adamw_weight_decay": 0.1, "ns_dtype": "float32"}
    with mock_torch_backend(device_type) if device_type else nullcontext():
        expected_model, _ = make_trained_model(2, **options)
        monkeypatch.delattr(torch, name)
        model, _ = make_trained_model(2, **options)
    for actual, expected in zip(model.parameters(), expected_model.parameters()):
        assert_close(actual.detach(), expected.detach())


def test_pending_gap_test_of_zero_gradient_matrix_runs_no_solver():
    params = [nn.Parameter(torch.zeros(4, 6)) for _ in range(2)]
    params[0].grad, params[1].grad = torch.eye(4, 6), torch.zeros(4, 6)
    with (
        mock_torch_backend("cuda") as backend,
        mock.patch.object(backend, "eigh", wraps=backend.eigh) as solver,
    ):
        optimizer = MiMuon(params, lr=0.02, check_every=10)
        for _ in range(10):
            optimizer.step()
    assert solver.call_count == 1


@pytest.mark.parametrize(("backends", "can_send"), [("meta:gloo", False), ("meta:nccl", True)])
def test_gloo_disables_work_sharing_for_gpu_replicas_and_rejects_shards(backends, can_send):
    param, group = nn.Parameter(torch.zeros(4, 6, device="meta")), object()
    with mock.patch.object(torch.distributed, "get_backend_config", return_value=backends):
        assert (DistributedCommunicator(group).get_replica_group(param) is group) == can_send
        if not can_send:
            param.device_mesh = mock.Mock(ndim=1, get_group=lambda: group)
            with pytest.raises(ValueError, match=r"gloo cannot.*nccl"):
                DistributedCommunicator().check_consistency([], [param], [{}])


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_inner_products_of_stacked_small_tensors_keep_input_order(device_type):
    shapes = [(3,), (2, 4), (2000, 600), (3,), (0,), (2, 4), (), (3,), (2, 4), (5,), (3,)]
    generator = torch.Generator().manual_seed(0)
    a, b = ([torch.rand(shape, generator=generator) for shape in shapes] for _ in "ab")
    cpu_context = nullcontext(CpuBackend(torch.device("cpu")))
    with cpu_context if device_type == "cpu" else mock_torch_backend(device_type) as backend:
        dots, squares = (backend._compute_inner_products(a, x, torch.float32) for x in (b, a))
    assert dots.tolist() == pytest.approx([float((x * y).sum()) for x, y in zip(a, b)], rel=1e-3)
    assert squares.tolist() == pytest.approx([float((x * x).sum()) for x in a], rel=1e-3)


def test_captured_step_copies_nothing_from_host():
    """Each graph replay would repeat the copy, from host memory that has been freed."""
    shapes = [(4, 6), (6,), (4, 6), (5, 5), (6,), (4, 6), (6,), (3,)]
    params = [nn.Parameter(torch.ones(shape)) for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    with mock_torch_backend("cuda") as backend:
        optimizer = MiMuon(params, lr=0.02, weight_decay=0.1)
        optimizer.step()
        with (
            mock.patch.object(backend, "is_capturing", True),
            mock.patch.object(
                backend, "make_constant", wraps=backend.make_constant
            ) as make_constant,
        ):
            optimizer.step()
    assert optimizer.report().step == 2
    make_constant.assert_not_called()


def test_probe_sends_no_float64_to_device_of_float32_parameters():
    params = [nn.Parameter(torch.ones(4, 6)), nn.Parameter(torch.ones(6).double())]
    for param in params:
        param.grad = torch.ones_like(param)
    host = CpuBackend(torch.device("cpu"))
    with (
        mock_torch_backend("other") as device,
        mock.patch.object(
            plan_cache, "_get_param_backend", lambda x: device if x.ndim == 2 else host
        ),
        mock.patch.object(device, "to_device", wraps=device.to_device) as to_device,
    ):
        MiMuon(params, lr=0.02).step()
    dtypes = {call.args[0].dtype for call in to_device.call_args_list}
    assert dtypes == {torch.float32, torch.int32}
