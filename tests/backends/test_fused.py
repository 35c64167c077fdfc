"""The fused CUDA backend against the default primitives: on a GPU, or in Triton's interpreter."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn

from benchmarks.mock_backend import mock_torch_backend
from mimuon.adapters.torch import MiMuon
from mimuon.backends import torch as torch_backends
from mimuon.backends.torch import fused, tensor_table
from mimuon.backends.torch.cuda import CudaBackend

from ..matrices import assert_close

pytestmark = pytest.mark.slow

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SHAPES = {"a": (24, 40), "b": (24, 40), "experts": (3, 9, 7), "qkv": (12, 5), "bias": (11,)}
ROUTING = {"layout": {"experts": "stack out in", "qkv": "out in"}, "split": {"qkv": 3}}


@contextmanager
def use_backend(name):
    """Yield the "fused" or the default "cuda" backend, with no padded buckets."""
    backend_class = fused.FusedCudaBackend if name == "fused" else CudaBackend
    if DEVICE.type == "cpu":
        context = mock_torch_backend(name)
    else:
        context = mock.patch.dict(torch_backends._backends, {DEVICE: backend_class(DEVICE)})
    with context, mock.patch.object(backend_class, "padding_cost", 0):
        yield torch_backends.get_backend(DEVICE)


@contextmanager
def record_kernel_names():
    names, launch = [], fused._launch_kernel

    def record_launch(kernel, *arguments):
        names.append(kernel.__name__)
        launch(kernel, *arguments)

    with mock.patch.object(fused, "_launch_kernel", record_launch):
        yield names


def make_arrays(seed, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return {n: torch.randn(s, generator=generator).to(DEVICE, dtype) for n, s in shapes.items()}


def make_optimizer(arrays, **options):
    """Return an optimizer with a group per array, each with its own coefficients."""
    groups = [
        {"params": [(name, nn.Parameter(x))], "momentum": 0.9 - 0.2 * i, "weight_decay": 0.1 * i}
        for i, (name, x) in enumerate(arrays.items())
    ]
    defaults = {"lr": 0.05, "ns_dtype": "float32", "adamw_weight_decay": 0.2}
    return MiMuon(groups, **defaults | (ROUTING if "qkv" in arrays else {}) | options)


def get_params(optimizer):
    return [group["params"][0] for group in optimizer.param_groups]


def run_step(optimizer, grads):
    for param, grad in zip(get_params(optimizer), grads.values()):
        param.grad = grad
    optimizer.step()


def read_master_weight(optimizer, param):
    weight, compensation = param.detach().float(), optimizer.state[param].get("remainder")
    if param.dtype == torch.bfloat16:
        return (weight.view(torch.int32) + compensation).view(torch.float32)
    return weight if compensation is None else weight + compensation.float() / 1024


def assert_matches_default(make_inputs, tolerance, step_count=2, **options):
    """Train on both backends from `make_inputs(seed)`, and return the fused kernels' names."""
    optimizers = []
    for name in ("cuda", "fused"):
        with use_backend(name), record_kernel_names() as kernel_names:
            optimizers.append(optimizer := make_optimizer(make_inputs(0), **options))
            for step in range(step_count):
                run_step(optimizer, make_inputs(step + 1))
    expected, actual = optimizers
    for expected_param, param in zip(get_params(expected), get_params(actual)):
        pairs = [(read_master_weight(actual, param), read_master_weight(expected, expected_param))]
        pairs += [
            (x, expected.state[expected_param][key])
            for key, x in actual.state[param].items()
            if key != "remainder"
        ]
        for pair in pairs:
            assert_close(*(x.double().cpu().numpy() for x in pair), tolerance)
    return kernel_names


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("nesterov", [False, True])
def test_fallback_step_matches_default_primitives(dtype, nesterov):
    names = assert_matches_default(
        lambda seed: make_arrays(seed, dtype), 1e-6, tau=float("inf"), nesterov=nesterov
    )
    assert names.count("param_kernel") == names.count("momentum_kernel") == 2 * 3


@pytest.mark.parametrize(
    "options",
    [
        {"lr_scaling": "original"},  # the default tau has a probe in its first step
        {"normuon": True, "nesterov": True},
        {"tau": 1.5, "criterion": "norm", "nesterov": True},  # a bucket has both branches
        {"tau": 0.02, "nesterov": True},
        {"tau": 0.02, "method": "svd"},
    ],
    ids=str,
)
def test_orthogonalized_step_matches_default_primitives(options):
    # Newton-Schulz amplifies the rounding of its input, and a gap is a difference.
    assert "param_kernel" in assert_matches_default(make_arrays, 1e-4, **options)


@pytest.mark.parametrize("shape", [(8, 2 * 2**11 + 8), (3, 2 * 2**11 + 1)], ids=str)
def test_tensors_of_several_chunks_match_default_primitives(shape):
    shapes = {"a": shape, "b": shape, "embed": shape, "empty": (0,), "scalar": ()}
    with mock.patch.object(tensor_table, "CHUNK_SIZE", 2**12):
        names = assert_matches_default(lambda seed: make_arrays(seed, shapes=shapes), 1e-4, 1)
    assert {"abs_max_kernel", "gradient_stats_kernel", "adamw_kernel"} < set(names)


@pytest.mark.parametrize("magnitude", [1e-38, 1e30])
def test_normalization_matches_default_at_extreme_magnitudes(magnitude):
    def make_inputs(seed):
        return {"a": make_arrays(seed)["a"] * (magnitude if seed else 0)}

    assert_matches_default(make_inputs, 1e-4, 1, tau=0)


def make_misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


@pytest.mark.parametrize(
    ("convert", "options", "is_fused"),
    [
        (lambda x, seed: make_misaligned(x), {}, True),
        (lambda x, seed: x.contiguous(memory_format=torch.channels_last), {}, True),
        (
            lambda x, seed: x.contiguous(memory_format=torch.channels_last),
            {"layout": {"conv": "in out out out"}, "normuon": True},
            False,
        ),
        (lambda x, seed: x.mT.contiguous().mT if seed else x, {}, False),
        (lambda x, seed: x.double(), {}, False),
        (lambda x, seed: x, {"momentum_dtype": "bfloat16"}, False),
        (lambda x, seed: x, {"cautious_weight_decay": True}, False),
        (lambda x, seed: x, {"layout": {"conv": "in out in in"}}, False),
    ],
    ids=[
        *("misaligned", "channels_last", "reordered outputs", "strided gradient", "float64"),
        *("momentum_dtype", "cautious", "permuted"),
    ],
)
def test_layout_and_options_select_kernels_or_default_primitives(convert, options, is_fused):
    def make_inputs(seed):
        return {"conv": convert(make_arrays(seed, shapes={"conv": (8, 4, 3, 2)})["conv"], seed)}

    names = assert_matches_default(make_inputs, 1e-4, 1, **options)
    assert ("param_kernel" in names) == is_fused


def test_missing_gradient_matches_default_primitives():
    def make_inputs(seed):
        return make_arrays(seed) | ({"a": None, "bias": None} if seed == 1 else {})

    assert_matches_default(make_inputs, 1e-4)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_every_half_precision_value_keeps_default_master_weight(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(DEVICE)
    values = values[~values.isnan()]
    compensations = values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))]
    results = []
    for name in ("cuda", "fused"):
        with use_backend(name):
            optimizer = MiMuon([param := nn.Parameter(values.clone())], lr=0.02)
            param.grad = torch.zeros_like(param)
            optimizer.step()
            compensation = optimizer.state[param]["remainder"]
            compensation.copy_(compensations.nan_to_num(0, 0, 0).view(compensation.dtype))
            optimizer.step()
        results.append((param.detach(), compensation))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["experts", "bias"])
@pytest.mark.parametrize(("dtype", "value"), [(torch.float32, "nan"), (torch.bfloat16, "-inf")])
def test_nonfinite_gradient_changes_nothing(name, dtype, value):
    with use_backend("fused"):
        optimizer = make_optimizer(make_arrays(0, dtype), nesterov=True)
        run_step(optimizer, make_arrays(1, dtype))
        tensors = [x for p in get_params(optimizer) for x in (p, *optimizer.state[p].values())]
        expected = [x.clone() for x in tensors]
        grads = make_arrays(2, dtype)
        grads[name].view(-1)[-1] = float(value)
        run_step(optimizer, grads)
        with pytest.warns(RuntimeWarning, match=f"in '{name}'"):
            optimizer.report()
    assert all(map(torch.equal, tensors, expected))


def test_step_invalidates_saved_parameters_in_autograd():
    with use_backend("fused"):
        optimizer = make_optimizer(make_arrays(0))
        losses = [param.square().sum() for param in get_params(optimizer)]
        run_step(optimizer, make_arrays(1))
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
