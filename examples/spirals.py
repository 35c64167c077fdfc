"""Two interleaved spirals, and a network's initial parameters, as NumPy arrays."""

import numpy as np


def generate_spirals(point_count=512):
    radius, labels = np.linspace(0.1, 1, point_count), np.arange(point_count) % 2
    angle = 3 * np.pi * radius + np.pi * labels
    points = 2 * radius * np.stack([np.cos(angle), np.sin(angle)])
    return points.T.astype(np.float32), labels[:, None].astype(np.float32)


def init_params(width=64):
    rng = np.random.default_rng(0)
    shapes = {"first.weight": (width, 2), "first.bias": (width,)}
    shapes |= {"second.weight": (width, width), "head.weight": (1, width)}
    return {
        name: rng.standard_normal(shape, np.float32) / shape[-1] ** 0.5
        for name, shape in shapes.items()
    }
