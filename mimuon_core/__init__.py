"""MiMuon's mathematics, on the Array API. The rule itself is in rule.py."""

from .backend import Backend
from .checkpoint.migration import register_moved_classes
from .functional import init, update
from .matrix_functions import min_gap, newton_schulz, spectral_power
from .options import Options
from .report import Report

register_moved_classes()

__version__ = "0.3.0"

__all__ = [
    "Backend",
    "Options",
    "Report",
    "init",
    "min_gap",
    "newton_schulz",
    "spectral_power",
    "update",
]
