"""The MLX and Keras runs whose states are saved here. This command wrote them on release 0.3.0:

KERAS_BACKEND=torch python -m tests.adapters.saved.frameworks DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np

from . import cases

OPTIONS = {key: cases.OPTIONS[key] for key in ("tau", "check_every", "momentum", "weight_decay")}


def make_gradient_like(param, step):
    name = "qkv" if len(param.shape) == 2 else "bias"
    return np.resize(cases.make_gradients(step)[name], param.shape).astype(np.float32)


class Mlx:
    def __init__(self):
        from mlx import nn

        from mimuon.adapters.mlx import MiMuon

        self.model = nn.Linear(3, 6)
        self.optimizer = MiMuon(0.1, layout={"weight": "out in"}, **OPTIONS)

    def step(self, step):
        import mlx.core as mx

        params = self.model.parameters().items()
        self.optimizer.update(
            self.model, {n: mx.array(make_gradient_like(param, step)) for n, param in params}
        )

    def get_params(self):
        return {name: np.array(param) for name, param in self.model.parameters().items()}

    def save(self, directory):
        import mlx.core as mx

        self.model.save_weights(str(directory / "mlx-model.safetensors"))
        mx.save_safetensors(directory / "mlx-state.safetensors", self.optimizer.state)

    def load(self, directory):
        import mlx.core as mx

        self.model.load_weights(str(directory / "mlx-model.safetensors"))
        self.optimizer.state = mx.load(directory / "mlx-state.safetensors")


class Keras:
    def __init__(self):
        import keras

        from mimuon.adapters.keras import MiMuon

        self.model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(6)])
        self.model.compile(MiMuon(0.1, layout={"*kernel": "in out"}, **OPTIONS), loss="mse")

    def step(self, step):
        import keras

        params = self.model.trainable_variables
        grads = [keras.ops.convert_to_tensor(make_gradient_like(param, step)) for param in params]
        self.model.optimizer.apply(grads, params)

    def get_params(self):
        return dict(zip(("weight", "bias"), self.model.get_weights()))

    def save(self, directory):
        self.model.save(directory / "model.keras")

    def load(self, directory):
        import keras

        self.model = keras.saving.load_model(directory / "model.keras")


def run_four_more_steps(run):
    """Return the parameters. The steps include a gap test, so the whole state affects them."""
    for step in range(cases.STEP_COUNT, cases.STEP_COUNT + 4):
        run.step(step)
    return run.get_params()


def assert_resumes_as_recorded(run_class):
    recordings = sorted(Path(__file__).parent.glob(f"format-?/{run_class.__name__.lower()}.npz"))
    assert recordings
    for recording in recordings:
        run = run_class()
        run.load(recording.parent)
        for name, param in run_four_more_steps(run).items():
            np.testing.assert_allclose(param, np.load(recording)[name], atol=1e-4)


def main(directory):
    for run_class in (Mlx, Keras):
        run = run_class()
        for step in range(cases.STEP_COUNT):
            run.step(step)
        run.save(directory)
        np.savez(directory / f"{run_class.__name__.lower()}.npz", **run_four_more_steps(run))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
