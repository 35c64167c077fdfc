"""Tests of `keras.distribution`, run in a subprocess since JAX sets its device count at startup."""

import keras
import numpy as np
import pytest
from keras import distribution, layers

from mimuon.adapters.keras import MiMuon


def train_model(make_distribution=None):
    if make_distribution:
        distribution.set_distribution(make_distribution())
    keras.utils.set_random_seed(0)
    # Keras compiles the initializer of a variable that takes 250 MiB on all devices together.
    embedding = layers.Embedding(32_000, 256)
    hidden = layers.Dense(16, "tanh", name="hidden")
    model = keras.Sequential([keras.Input((2,), dtype="int32"), embedding, hidden, layers.Dense(1)])
    model.compile(MiMuon(0.02, weight_decay=0.1), "mse")
    tokens = np.arange(32).reshape(16, 2)
    result = model.fit(tokens, tokens[..., None] % 2, 8, 2, verbose=0, shuffle=False)
    assert (model.optimizer.report().step, model.optimizer.report().share) == (4, 1)
    return result.history["loss"]


def make_model_parallel(mesh_shape):
    mesh = distribution.DeviceMesh(mesh_shape, ("batch", "model"), distribution.list_devices())
    layouts = distribution.LayoutMap(mesh)
    layouts["embeddings"] = layouts["hidden/kernel"] = (None, "model")
    return distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")


def assert_jax_matches_single_device():
    expected_losses = train_model()
    for make_distribution in (distribution.DataParallel, lambda: make_model_parallel((2, 4))):
        np.testing.assert_allclose(train_model(make_distribution), expected_losses, rtol=1e-3)


def assert_torch_rejects_model_parallel():
    import torch

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    optimizer = MiMuon(0.02)
    distribution.set_distribution(make_model_parallel((1, 1)))
    with pytest.raises(ValueError, match=r"ModelParallel.*KERAS_BACKEND=jax"):
        MiMuon(0.02)
    with pytest.raises(ValueError, match=r"ModelParallel.*KERAS_BACKEND=jax"):
        optimizer.build([keras.Variable(np.ones((4, 4), "float32"))])


if __name__ == "__main__":
    if keras.backend.backend() == "jax":
        assert_jax_matches_single_device()
    else:
        assert_torch_rejects_model_parallel()
