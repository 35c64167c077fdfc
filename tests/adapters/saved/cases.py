"""The training runs whose states are saved in this directory.

They use only the documented API, so that they also run on the old releases. In a fixture's name,
"braking" means saved during fallback steps, and "extras" means with `EXTENSION_OPTIONS`.
"""

import numpy as np

SHAPES = {"embed": (4, 2), "qkv": (6, 3), "experts": (2, 3, 4), "bias": (2,)}
# A numeric tau, since its steps are the same in every release. This one takes both branches.
OPTIONS = {"tau": 0.01, "check_every": 4, "momentum": 0.5, "weight_decay": 0.1}
OPTIONS |= {"layout": {"experts": "stack in out", "qkv": "out in"}, "split": {"qkv": (4, 2)}}
STEP_COUNT = 6
ORBAX_CASES = {
    "orbax": {},
    "orbax-bfloat16": {"dtype": "bfloat16"},
    "orbax-injected": {"is_injected": True},
}
TORCH_CASES = {"torch-bfloat16": {"dtype": "bfloat16"}, "torch-groups": {"has_groups": True}}

# Format 2 is also saved with the options that it added, and during fallback steps.
EXTENSION_OPTIONS = {"tau_ratio": 0.1, "normuon": True, "momentum_dtype": "bfloat16"}
FALLBACK_OPTIONS = {"tau": "auto", "check_every": None}
FALLBACK_STEP_COUNT = 100
TORCH_FORMAT_2_CASES = TORCH_CASES | {
    "torch-extras": EXTENSION_OPTIONS,
    "torch-braking": FALLBACK_OPTIONS,
}
ORBAX_FORMAT_2_CASES = ORBAX_CASES | {
    "orbax-injected-extras": EXTENSION_OPTIONS | {"is_injected": True},
    "orbax-braking": FALLBACK_OPTIONS,
}


def get_saved_step_count(name):
    """Return the number of steps that the run `name` had taken when it was saved."""
    return FALLBACK_STEP_COUNT if "braking" in name else STEP_COUNT


def make_gradients(step):
    """Return the gradients of a step. Their scale drops sharply at step 70.

    They come from a formula, since a random generator's stream may change between releases.
    """
    scale = 1 / 16 if step < 70 else 2**-20
    return {
        name: scale * np.sin((step + 1) * np.arange(1, 1 + np.prod(shape)) ** 2).reshape(shape)
        for name, shape in SHAPES.items()
    }


def flatten_states(states):
    return {f"{name} {key}": x for name, state in zip(SHAPES, states) for key, x in state.items()}


class NumPy:
    def __init__(self, dtype="float32", **options):
        from mimuon.adapters.numpy import MiMuon

        self.model = {name: np.zeros(shape, dtype) for name, shape in SHAPES.items()}
        self.optimizer = MiMuon(self.model, 0.1, **OPTIONS | options)

    def step(self, step):
        self.optimizer.step(
            {n: grad.astype(self.model[n].dtype) for n, grad in make_gradients(step).items()}
        )

    def get_params(self):
        return self.model

    def report(self):
        return self.optimizer.report()

    def get_state_arrays(self):
        return flatten_states(self.optimizer.state_dict()["state"])


class Torch:
    def __init__(self, dtype="float32", has_groups=False, is_sharded=False, **options):
        import torch
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        from mimuon.adapters.torch import MiMuon

        mesh = init_device_mesh("cpu", (2,)) if is_sharded else None

        def to_tensor(x):
            x = torch.tensor(x).to(getattr(torch, dtype))
            return distribute_tensor(x, mesh, [Shard(0)]) if is_sharded else x

        self.to_tensor = to_tensor
        self.model = torch.nn.ParameterDict(
            [(n, to_tensor(np.zeros(s))) for n, s in SHAPES.items()]
        )
        groups = [
            {"params": [self.model["embed"]], "algorithm": "adamw", "lr": 0.01, "weight_decay": 1},
            {"params": [self.model["qkv"]], "lr": 0.05, "nesterov": True},
            {"params": [self.model["experts"], self.model["bias"]], "weight_decay": 0.5},
        ]
        options = OPTIONS | ({"tau": 1e-4} if is_sharded else {}) | options
        self.optimizer = MiMuon(
            groups if has_groups else self.model, 0.1, model=self.model, **options
        )

    def step(self, step):
        for name, grad in make_gradients(step).items():
            self.model[name].grad = self.to_tensor(grad)
        self.optimizer.step()

    def report(self):
        return self.optimizer.report()

    def get_distributed_state(self, is_flat=False):
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

        kwargs = StateDictOptions(flatten_optimizer_state_dict=is_flat)
        model, optimizer = get_state_dict(self.model, self.optimizer, options=kwargs)
        return {"model": model, "optimizer": optimizer}

    def get_params(self):
        return {name: self.to_numpy(param) for name, param in self.model.items()}

    def get_state_arrays(self):
        states = flatten_states(self.optimizer.state[param] for param in self.model.values())
        return {key: self.to_numpy(x) for key, x in states.items()}

    @staticmethod
    def to_numpy(x):
        return (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().double().numpy()


class Optax:
    def __init__(self, dtype="float32", is_injected=False, **options):
        import jax.numpy as jnp
        import optax

        from mimuon.adapters.optax import mimuon

        self.model = {name: jnp.zeros(shape, dtype) for name, shape in SHAPES.items()}
        options = OPTIONS | options
        if is_injected:
            del options["check_every"]
        factory = optax.inject_hyperparams(mimuon) if is_injected else mimuon
        self.transform = factory(0.1, ns_dtype="float32", **options)
        self.state = self.transform.init(self.model)

    def step(self, step):
        import optax

        grads = {
            name: grad.astype(self.model[name].dtype) for name, grad in make_gradients(step).items()
        }
        updates, self.state = self.transform.update(grads, self.state, self.model)
        self.model = optax.apply_updates(self.model, updates)

    def report(self):
        from mimuon.adapters.optax import report

        return report(self.state)

    def get_params(self):
        return {name: np.asarray(param, np.float64) for name, param in self.model.items()}

    def get_state_arrays(self):
        import jax

        leaves = jax.tree.leaves_with_path(self.state)
        return {jax.tree_util.keystr(path): np.array(x, np.float64) for path, x in leaves}


class CuPy(NumPy):
    """Requires CuPy, or `fake_cupy.mock_cupy()`."""

    def __init__(self):
        import cupy

        from mimuon.adapters.cupy import MiMuon

        self.to_cupy = lambda x: cupy.asarray(x.astype("float32")).view(cupy.ndarray)
        self.model = {name: self.to_cupy(np.zeros(shape)) for name, shape in SHAPES.items()}
        self.optimizer = MiMuon(self.model, 0.1, ns_dtype="float32", **OPTIONS)

    def step(self, step):
        self.optimizer.step(
            {name: self.to_cupy(grad) for name, grad in make_gradients(step).items()}
        )
