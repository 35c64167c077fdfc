"""Every adapter on every device behind one interface, which takes and returns NumPy arrays.

To run the conformance suite on a new framework, add a driver here. Matrices have the shape
(out, in), and `get_state()` uses the per-parameter keys of the saved format, which
conformance/reference.py describes.
"""

import functools
import importlib.util
import io
import itertools
import os
import pickle
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np

from benchmarks.mock_backend import mock_torch_backend, set_gpu_kernels
from mimuon_core import Backend, Options, functional
from mimuon_core.checkpoint.schema import MATRIX_KEYS
from mimuon_core.functional import State
from mimuon_core.metrics import Metrics
from mimuon_core.planning.plan import get_matrix_offsets
from mimuon_core.report import make_report, split_stats
from mimuon_core.routing import Tensor, route_model
from mimuon_core.routing.overrides import Overrides

from . import fake_cupy

INPLACE_KEYS = {"first moment": "exp_avg", "second moment": "exp_avg_sq"}
POOLED_KEYS = {key.per_model: key.per_parameter for key in MATRIX_KEYS.values()}
FUNCTIONAL_KEYS = {"first moment": "momentum", "second moment": "second_moment"}


class Driver:
    """Base class of the test harnesses. An instance holds parameters and their optimizer."""

    library = "numpy"
    is_inplace = False
    is_gpu = False
    is_default = True  # whether it runs without `--drivers`
    dtypes = ("float16", "bfloat16", "float32", "float64")
    allows_missing_gradients = True
    has_saved_format = True
    counts_skips = True
    warns_on_skip = True

    def __init__(self, params, dtype="float32", **options):
        if self.is_gpu and dtype != "float64":  # the half-precision default is tested separately
            options.setdefault("ns_dtype", "float32")
        self.dtype, self.options = dtype, {"lr": 1.0, **options}
        self.removed_names, self.lr_schedule = set(), None
        self.initialize({name: np.asarray(param, np.float64) for name, param in params.items()})

    def step(self, grads):
        """Take one optimizer step. A gradient may be None."""
        if self.lr_schedule:
            self.change_options(lr=next(self.lr_schedule))
        self.apply_gradients(
            {n: None if n in self.removed_names else grad for n, grad in grads.items()}
        )

    def change_options(self, **options):
        """Set options between steps, as this framework's users do."""
        self.set_options(options)
        self.options |= options

    def set_options(self, options):
        for name, value in options.items():
            setattr(self.optimizer, self.lr_name if name == "lr" else name, value)

    def schedule_lr(self, schedule):
        """Call this before the first step, with a function of the step's index."""
        self.lr_schedule = map(schedule, itertools.count())

    def remove_param(self, name):
        """Stop training a parameter."""
        self.removed_names.add(name)

    def convert_gradients(self, grads):
        return {
            name: None if grad is None else self.from_numpy(grad) for name, grad in grads.items()
        }

    @classmethod
    @functools.cache
    def get_unavailable_reason(cls):
        if importlib.util.find_spec(cls.library) is None:
            return f"{cls.library} is not installed"
        return f"{cls.library} sees no GPU" if cls.is_gpu and not cls.has_gpu() else None

    @classmethod
    def is_optional(cls):
        """Return whether this driver may be unavailable in a working installation."""
        return cls.is_gpu

    #: Returns the context in which the driver runs, with any mocks that it needs.
    activate = staticmethod(nullcontext)

    def get_params(self):
        return {name: self.to_numpy(param) for name, param in self.params.items()}

    def get_states(self):
        return {name: self.get_state(name) for name in self.params}

    def to_numpy(self, x):
        x = np.asarray(x)
        return x.copy() if x.dtype.kind in "bi" else x.astype(np.float64)


class ArrayApiStrict(Driver):
    """The core without an adapter, on its default backend."""

    library = "array_api_strict"
    dtypes = ("float32", "float64")
    has_saved_format = counts_skips = warns_on_skip = False  # only adapters implement these

    def initialize(self, params):
        self.xp = importlib.import_module(self.library)
        self.params = {name: self.from_numpy(param) for name, param in params.items()}
        self.backend = Backend.of(self.xp.zeros(1))
        overrides = Overrides.checked(*map(self.options.get, ("adamw", "layout", "split")))
        self.parsed_options = Options.from_mapping(self.options)
        self.routes = route_model(
            [Tensor(n, param.shape) for n, param in params.items()], overrides
        )
        self.opt_state = functional.init(
            self.backend, self.routes, list(self.params.values()), self.parsed_options
        )

    def from_numpy(self, x):
        return self.xp.asarray(np.asarray(x, self.dtype))

    def set_options(self, options):
        self.parsed_options = self.parsed_options.replace_checked(**options)

    def apply_gradients(self, grads):
        params = list(self.params.values())
        grad_list = list(map(self.convert_gradients(grads).get, self.params))
        with np.errstate(all="ignore"):
            deltas, self.opt_state = functional.update(
                self.backend, self.parsed_options, self.routes, grad_list, self.opt_state, params
            )
        self.params = {
            n: param if x is None else param + x for n, param, x in zip(self.params, params, deltas)
        }

    def get_state(self, name):
        i = list(self.params).index(name)
        state = {"momentum": self.opt_state.momenta[i]}
        state["usual_share"] = self.opt_state.grad_fractions[i : i + 1]
        if self.routes[i].layout:
            if self.parsed_options.normuon:
                state["output_moment"] = self.opt_state.second_moments[i]
            matrices = self.opt_state.matrices.slice_matrices(
                *get_matrix_offsets(self.routes)[i : i + 2]
            )
            state |= {key.per_parameter: getattr(matrices, x) for x, key in MATRIX_KEYS.items()}
        return {key: self.to_numpy(x) for key, x in state.items()}

    def report(self):
        list_state = self.map_state_arrays(self.opt_state, lambda x: np.asarray(x).tolist())
        return make_report(
            np,
            self.routes,
            split_stats(self.routes, list_state.step, list_state.matrices, list_state.metrics),
        )

    def save_state(self):
        return pickle.dumps(self.map_state_arrays(self.opt_state, np.asarray))

    def load_state(self, saved):
        self.opt_state = self.map_state_arrays(pickle.loads(saved), self.xp.asarray)

    @staticmethod
    def map_state_arrays(state, convert):
        moments = ([x if x is None else convert(x) for x in arrays] for arrays in state[1:3])
        matrices, fractions = state.matrices.map_fields(convert), convert(state.grad_fractions)
        metrics = Metrics(*map(convert, state.metrics))
        step = convert(state.step)
        return State(step, *moments, matrices, state.compensations, fractions, metrics)


class NumPy(Driver):
    adapter = "numpy"
    lr_name = "lr"
    is_inplace = True

    def initialize(self, params):
        if self.dtype == "bfloat16" or "bfloat16" in self.options.values():
            importlib.import_module("ml_dtypes")
        self.xp = importlib.import_module(self.library)
        self.params = {name: self.from_numpy(param) for name, param in params.items()}
        adapter = importlib.import_module(f"mimuon.adapters.{self.adapter}")
        self.optimizer = adapter.MiMuon(self.params, **self.options)

    def from_numpy(self, x):
        return self.xp.asarray(np.array(x).astype(self.dtype))

    def apply_gradients(self, grads):
        self.grads = self.convert_gradients(grads)
        self.optimizer.step(self.grads)

    def get_state(self, name):
        state = self.optimizer.state_dict()["state"][list(self.params).index(name)]
        return {key: Driver.to_numpy(self, x) for key, x in state.items()}

    def report(self):
        return self.optimizer.report()

    def save_state(self):
        return pickle.dumps(self.optimizer.state_dict())

    def save_corrupted_state(self, name, field, corrupt):
        """Return a saved state with `corrupt` applied to one array, and that array's key."""
        saved, key = self.optimizer.state_dict(), INPLACE_KEYS.get(field, field)
        state = saved["state"][list(self.params).index(name)]
        state[key] = corrupt(state[key])
        return pickle.dumps(saved), key

    def load_state(self, saved):
        self.optimizer.load_state_dict(pickle.loads(saved))


class CuPy(NumPy):
    library = adapter = "cupy"
    is_gpu = True

    @staticmethod
    def has_gpu():
        return importlib.import_module("cupy").is_available()

    def to_numpy(self, x):
        return super().to_numpy(self.xp.asnumpy(x))


class CuPySimulated(NumPy):
    """The real CuPy adapter and backend, on a fake CuPy that is implemented with NumPy."""

    adapter = "cupy"
    is_gpu = True
    has_gpu = staticmethod(lambda: True)

    @staticmethod
    @contextmanager
    def activate():
        with fake_cupy.mock_cupy(), np.errstate(all="ignore"):
            yield

    def from_numpy(self, x):
        return super().from_numpy(x).view(fake_cupy.FakeCupyArray)


class Torch(Driver):
    library = "torch"
    is_inplace = True
    device = "cpu"

    def initialize(self, params):
        from mimuon.adapters.torch import MiMuon

        self.torch = importlib.import_module("torch")
        self.params = {
            name: self.from_numpy(param).requires_grad_() for name, param in params.items()
        }
        self.optimizer = MiMuon(self.params.items(), **self.options)

    def from_numpy(self, x):
        return self.torch.tensor(np.array(x), device=self.device).to(
            getattr(self.torch, self.dtype)
        )

    def to_numpy(self, x):
        return super().to_numpy((x.double() if x.is_floating_point() else x).detach().cpu())

    def apply_gradients(self, grads):
        self.grads = self.convert_gradients(grads)
        for name, grad in self.grads.items():
            self.params[name].grad = grad
        self.optimizer.step()

    def get_state(self, name):
        state = self.optimizer.state.get(self.params[name], {})
        return {key: self.to_numpy(x) for key, x in state.items() if not key.startswith("route")}

    def report(self):
        return self.optimizer.report()

    def set_options(self, options):
        self.optimizer.param_groups[0].update(options)

    def schedule_lr(self, schedule):
        scheduler = self.torch.optim.lr_scheduler.LambdaLR(self.optimizer, schedule)
        self.optimizer.register_step_post_hook(lambda *_: scheduler.step())

    def remove_param(self, name):
        group = self.optimizer.param_groups[0]
        group["params"] = [x for x in group["params"] if x is not self.params[name]]

    def save_corrupted_state(self, name, field, corrupt):
        saved = self.torch.load(io.BytesIO(self.save_state()), map_location="cpu")
        state, key = saved["state"][list(self.params).index(name)], INPLACE_KEYS.get(field, field)
        state[key] = self.torch.tensor(corrupt(state[key].numpy()))
        self.torch.save(saved, file := io.BytesIO())
        return file.getvalue(), key

    def save_state(self):
        self.torch.save(self.optimizer.state_dict(), file := io.BytesIO())
        return file.getvalue()

    def load_state(self, saved):
        self.optimizer.load_state_dict(self.torch.load(io.BytesIO(saved), weights_only=True))


class TorchLazy(Torch):
    """torch's lazy device, a real non-CPU device. As on MPS, gap tests run on the host."""

    device = "lazy"

    @staticmethod
    @functools.cache
    def activate():
        importlib.import_module("torch._lazy.ts_backend").init()  # may be called only once
        return nullcontext()

    def initialize(self, params):
        from mimuon.backends.torch import get_backend

        backend = get_backend(importlib.import_module("torch").device("lazy:0"))
        # Some such devices have float64, as some Intel GPUs do.
        backend.has_float64 = self.options.get("ns_dtype") == "float64"
        super().initialize(params)

    def apply_gradients(self, grads):
        super().apply_gradients(grads)
        self.torch._lazy.mark_step()

    def save_state(self):
        """torch cannot pickle a lazy tensor, whichever optimizer holds it."""
        from torch.utils._pytree import tree_map_only

        saved = tree_map_only(self.torch.Tensor, self.torch.Tensor.cpu, self.optimizer.state_dict())
        self.torch.save(saved, file := io.BytesIO())
        return file.getvalue()


class TorchCudaSimulated(Torch):
    """The real CUDA backend, on torch's CPU kernels."""

    is_gpu = True
    has_gpu = staticmethod(lambda: True)
    activate = staticmethod(functools.partial(mock_torch_backend, "cuda"))


class TorchCuda(Torch):
    device = "cuda"
    is_gpu = True

    @staticmethod
    def has_gpu():
        return importlib.import_module("torch").cuda.is_available()


class TorchCudaKernels(TorchCuda):
    activate = staticmethod(functools.partial(set_gpu_kernels, True))


class TorchCudaInterpreted(TorchCudaSimulated):
    """The fused CUDA backend, in Triton's interpreter. That is slow, so it runs only on request."""

    is_default = False
    activate = staticmethod(functools.partial(mock_torch_backend, "fused"))

    @classmethod
    def get_unavailable_reason(cls):
        if importlib.util.find_spec("triton") is None:
            return "triton is not installed"
        return None if TorchCuda.get_unavailable_reason() else "Triton compiles for the GPU"


class Optax(Driver):
    """Runs under `jit`, with x64 disabled unless the parameters are float64."""

    library = "optax"
    allows_missing_gradients = False
    warns_on_skip = False  # under `jit`, only the report shows a skipped step

    @classmethod
    def get_unavailable_reason(cls):
        reason = super().get_unavailable_reason()
        return reason or (None if cls.is_gpu or not cls.has_gpu() else "JAX defaults to its GPU")

    @classmethod
    def is_optional(cls):
        return cls.is_gpu or cls.get_unavailable_reason() == "JAX defaults to its GPU"

    @staticmethod
    def has_gpu():
        return importlib.import_module("jax").default_backend() == "gpu"

    def initialize(self, params):
        self.x64_context = functools.partial(
            importlib.import_module("jax").enable_x64, self.dtype == "float64"
        )
        self.set_options({})
        with self.x64_context():
            self.params = {name: self.from_numpy(param) for name, param in params.items()}
            self.opt_state = self.transform.init(self.params)

    def set_options(self, options):
        import jax
        import optax

        from mimuon.adapters.optax import mimuon

        options = self.options | options
        self.transform = transform = mimuon(options.pop("lr"), **options)

        @jax.jit
        def step(params, grads, state):
            updates, state = transform.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self.jitted_step = step

    def schedule_lr(self, schedule):
        self.change_options(lr=schedule)

    def transpose_layout(self, x):
        """Convert between (out, in) and Flax's (in, out), unless the test sets `layout`."""
        return x if "layout" in self.options else x.T

    def from_numpy(self, x):
        return importlib.import_module("jax.numpy").asarray(
            self.transpose_layout(np.asarray(x)), self.dtype
        )

    def get_params(self):
        return {name: self.transpose_layout(param) for name, param in super().get_params().items()}

    def apply_gradients(self, grads):
        with self.x64_context():
            grads = self.convert_gradients(grads)
            self.params, self.opt_state = self.jitted_step(self.params, grads, self.opt_state)

    def get_state(self, name):
        state = {"momentum": self.transpose_layout(self.to_numpy(self.opt_state.momentum[name]))}
        if hasattr(second_moment := self.opt_state.second_moment[name], "remainder"):
            state["remainder"] = self.transpose_layout(self.to_numpy(second_moment.remainder))
        if self.options.get("normuon"):
            state["output_moment"] = self.to_numpy(getattr(second_moment, "moment", second_moment))
        grad_fractions = self.to_numpy(self.opt_state.tracker.usual_shares)
        state["usual_share"] = grad_fractions[[sorted(self.params).index(name)]]
        matrices = [row.parameter for row in self.report().rows if row.route == "mimuon"]
        if matrix_indices := [i for i, parameter in enumerate(matrices) if parameter == name]:
            state |= {
                key: self.to_numpy(getattr(self.opt_state.tracker, x))[matrix_indices]
                for x, key in POOLED_KEYS.items()
            }
        return state

    def report(self):
        return importlib.import_module("mimuon.adapters.optax").report(self.opt_state)

    def save_state(self):
        """Serialize the arrays by tree path, as checkpoint libraries store them."""
        import jax

        leaves = jax.tree.leaves_with_path(self.opt_state)
        return pickle.dumps({jax.tree_util.keystr(path): np.asarray(x) for path, x in leaves})

    def save_corrupted_state(self, name, field, corrupt):
        arrays, key = pickle.loads(self.save_state()), FUNCTIONAL_KEYS.get(field, field)
        path = f".tracker.{key}" if key in POOLED_KEYS else f".{key}[{name!r}]"
        return pickle.dumps(arrays | {path: corrupt(arrays[path])}), key

    def load_state(self, saved):
        import jax

        from mimuon.adapters.optax import restore_older

        def fill_target(target):
            arrays = dict(np.load(io.BytesIO(saved), allow_pickle=True))  # .npz, or a pickle
            tree = jax.tree.map_with_path(
                lambda path, _: arrays.pop(jax.tree_util.keystr(path)), target
            )
            assert not arrays
            return tree

        self.opt_state = restore_older(self.opt_state, fill_target)


class OptaxGpu(Optax):
    is_gpu = True


class FlatStateDriver(Driver):
    """Base class for the adapters whose state is a dict of named arrays."""

    lr_name = "learning_rate"

    @classmethod
    def is_optional(cls):
        return True  # each is required by a separate tox environment

    def get_state(self, name):
        i, arrays = list(self.params).index(name), self.get_state_arrays()
        routes = self.optimizer._routes
        state = {"momentum": self.transpose_layout(self.to_numpy(arrays[f"momentum_{i}"]))}
        state["usual_share"] = self.to_numpy(arrays["usual_shares"])[i : i + 1]
        if f"remainder_{i}" in arrays:
            state["remainder"] = self.transpose_layout(self.to_numpy(arrays[f"remainder_{i}"]))
        if routes[i].layout:
            if self.options.get("normuon"):
                state["output_moment"] = self.to_numpy(arrays[f"second_moment_{i}"])
            matrix_indices = slice(*get_matrix_offsets(routes)[i : i + 2])
            for field, key in POOLED_KEYS.items():
                state[key] = self.to_numpy(arrays[f"tracker_{field}"])[matrix_indices]
        return state

    def get_state_key(self, name, field):
        key = FUNCTIONAL_KEYS.get(field, field)
        index = list(self.params).index(name)
        return f"tracker_{key}" if key in POOLED_KEYS else f"{key}_{index}"

    def create_optimizer(self, adapter):
        options = dict(self.options)
        self.optimizer = adapter.MiMuon(options.pop("lr"), **options)

    @staticmethod
    def patch_routing(adapter):
        """Return a context in which no test matrix is routed to AdamW as a model's output head."""
        return mock.patch.object(adapter, "route_layers", lambda *args: route_model(*args[:3]))

    def get_params(self):
        return {name: self.transpose_layout(param) for name, param in super().get_params().items()}

    def report(self):
        return self.optimizer.report()


class Mlx(FlatStateDriver):
    library = "mlx"

    def initialize(self, params):
        self.mx = importlib.import_module("mlx.core")
        self.params = {name: self.from_numpy(param) for name, param in params.items()}
        adapter = importlib.import_module("mimuon.adapters.mlx")
        self.create_optimizer(adapter)
        with self.patch_routing(adapter):
            self.optimizer.init(self.params)
        self.optimizer.state = self.optimizer.state

    def transpose_layout(self, x):
        return x

    def from_numpy(self, x):
        upcast = self.mx.array(np.array(x, np.float64), self.mx.float64)
        return upcast.astype(getattr(self.mx, self.dtype))

    def to_numpy(self, x):
        is_float = self.mx.issubdtype(x.dtype, self.mx.floating)
        return super().to_numpy(np.array(x.astype(self.mx.float64) if is_float else x))

    def get_state_arrays(self):
        return self.optimizer.state

    def schedule_lr(self, schedule):
        self.change_options(lr=schedule)

    def save_corrupted_state(self, name, field, corrupt):
        state, key = dict(self.optimizer.state), self.get_state_key(name, field)
        state[key] = self.mx.array(corrupt(np.array(state[key])))
        self.mx.save_safetensors(file := io.BytesIO(), state)
        return file.getvalue(), key

    def apply_gradients(self, grads):
        grads = {name: self.from_numpy(grad) for name, grad in grads.items() if grad is not None}
        self.params |= self.optimizer.apply_gradients(grads, self.params)
        self.mx.eval(self.params, self.optimizer.state)

    def save_state(self):
        self.mx.save_safetensors(file := io.BytesIO(), self.optimizer.state)
        return file.getvalue()

    def load_state(self, saved):
        lr_entry = {"learning_rate": self.optimizer.learning_rate}
        self.optimizer.state = self.mx.load(io.BytesIO(saved), format="safetensors") | lr_entry


class Keras(FlatStateDriver):
    """Runs on the backend that KERAS_BACKEND names."""

    library = "keras"

    @classmethod
    def get_unavailable_reason(cls):
        return super().get_unavailable_reason() or (
            None if os.getenv("KERAS_BACKEND") else "KERAS_BACKEND is unset"
        )

    def initialize(self, params):
        self.keras = importlib.import_module("keras")
        self.x64_context = nullcontext
        if self.keras.backend.backend() == "jax" and self.dtype == "float64":
            self.x64_context = importlib.import_module("jax").enable_x64
        adapter = importlib.import_module("mimuon.adapters.keras")
        with self.x64_context(), self.patch_routing(adapter):
            self.create_optimizer(adapter)
            self.params = {
                name: self.keras.Variable(self.from_numpy(param), dtype=self.dtype, name=name)
                for name, param in params.items()
            }
            self.optimizer.build(list(self.params.values()))

    transpose_layout = Optax.transpose_layout

    def from_numpy(self, x):
        upcast = np.array(
            self.transpose_layout(np.asarray(x)), "float64" if self.dtype == "float64" else "f4"
        )
        return self.keras.ops.cast(
            self.keras.ops.convert_to_tensor(upcast, upcast.dtype.name), self.dtype
        )

    def to_numpy(self, x):
        return super().to_numpy(self.keras.ops.convert_to_numpy(x))

    def get_state_arrays(self):
        return self.optimizer._state

    def schedule_lr(self, schedule):
        class Schedule(self.keras.optimizers.schedules.LearningRateSchedule):
            def __call__(self, step):
                return schedule(step.value)

        self.change_options(lr=Schedule())

    def apply_gradients(self, grads):
        names = [name for name in self.params if grads[name] is not None]
        with self.x64_context():
            grad_list = [self.from_numpy(grads[name]) for name in names]
            self.optimizer.apply(grad_list, [self.params[name] for name in names])

    def save_state(self):
        self.optimizer.save_own_variables(store := {})
        return pickle.dumps(store)

    def save_corrupted_state(self, name, field, corrupt):
        store, key = pickle.loads(self.save_state()), self.get_state_key(name, field)
        index = str([x.name for x in self.optimizer.variables].index(key))
        return pickle.dumps(store | {index: corrupt(store[index])}), key

    def load_state(self, saved):
        self.optimizer.load_own_variables(pickle.loads(saved))


DRIVERS = {
    "strict": ArrayApiStrict,
    "numpy": NumPy,
    "cupy-simulated": CuPySimulated,
    "torch": Torch,
    "torch-lazy": TorchLazy,
    "torch-cuda-simulated": TorchCudaSimulated,
    "torch-cuda-interpreted": TorchCudaInterpreted,
    "optax": Optax,
    "mlx": Mlx,
    "keras": Keras,
    "torch-cuda": TorchCuda,
    "torch-cuda-kernels": TorchCudaKernels,
    "optax-gpu": OptaxGpu,
    "cupy": CuPy,
}
