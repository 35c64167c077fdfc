"""Trains a small network on two spirals with NumPy, or with CuPy under --cupy."""

import sys

from .spirals import generate_spirals, init_params


def main(use_cupy=False):
    if use_cupy:
        import cupy as xp

        from mimuon.adapters.cupy import MiMuon
    else:
        import numpy as xp

        from mimuon.adapters.numpy import MiMuon

    points, labels = map(xp.asarray, generate_spirals())
    params = {name: xp.asarray(param) for name, param in init_params().items()}
    optimizer = MiMuon(params, lr=0.05)
    for step in range(400):
        hidden1 = xp.maximum(points @ params["first.weight"].T + params["first.bias"], 0)
        hidden2 = xp.maximum(hidden1 @ params["second.weight"].T, 0)
        logits = hidden2 @ params["head.weight"].T

        grad_logits = (0.5 + 0.5 * xp.tanh(logits / 2) - labels) / len(labels)
        grad_hidden2 = grad_logits @ params["head.weight"] * (hidden2 > 0)
        grad_hidden1 = grad_hidden2 @ params["second.weight"] * (hidden1 > 0)
        optimizer.lr = 0.05 * (1 - step / 400)
        optimizer.step(
            {
                "first.weight": grad_hidden1.T @ points,
                "first.bias": grad_hidden1.sum(0),
                "second.weight": grad_hidden2.T @ hidden1,
                "head.weight": grad_logits.T @ hidden2,
            }
        )
    print(optimizer.report())
    print(f"loss {float((xp.logaddexp(0, logits) - labels * logits).mean()):.4f}")


if __name__ == "__main__":
    main("--cupy" in sys.argv)
