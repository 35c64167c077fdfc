"""Trains a small network on two spirals with optax."""

import jax
import optax

from mimuon.adapters.optax import mimuon, report

from .spirals import generate_spirals, init_params


def main():
    points, labels = generate_spirals()
    params = {name: param.T for name, param in init_params().items()}  # Flax's (in, out)

    def compute_loss(params):
        hidden = jax.nn.relu(points @ params["first.weight"] + params["first.bias"])
        hidden = jax.nn.relu(hidden @ params["second.weight"])
        return optax.sigmoid_binary_cross_entropy(hidden @ params["head.weight"], labels).mean()

    optimizer = mimuon(optax.linear_schedule(0.05, 0.0, 400))
    state = optimizer.init(params)

    @jax.jit
    def train_step(params, state):
        updates, state = optimizer.update(jax.grad(compute_loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    for _ in range(400):
        params, state = train_step(params, state)
    print(report(state))
    print(f"loss {compute_loss(params):.4f}")


if __name__ == "__main__":
    main()
