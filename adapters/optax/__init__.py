"""MiMuon as optax gradient transformations."""

from .reports import metrics, report
from .restore import restore_older
from .state import MiMuonState
from .transform import mimuon, scale_by_mimuon

__all__ = [
    "MiMuonState",
    "metrics",
    "mimuon",
    "report",
    "restore_older",
    "scale_by_mimuon",
]
