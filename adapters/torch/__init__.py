"""MiMuon as a `torch.optim.Optimizer`."""

from .optimizer import MiMuon

__all__ = ["MiMuon"]
