import numpy as np
import pytest

from mimuon_core import Options
from mimuon_core.options import OPTION_NAMES

INVALID_VALUES = {
    "lr": [-1, np.nan, np.inf, None, "fast", True, [0.1, 0.2]],
    "momentum": [1, -0.1],
    "weight_decay": [-1],
    "tau": [-1e-9, np.nan, "Auto", None],
    "tau_ratio": [0, 1, None],
    "fallback_rate": [0, 1.1],
    "criterion": ["svd", None, ["gap"]],
    "check_every": [0, 1.5, True],
    "nesterov": ["maybe", 0.5, None],
    "method": ["qr"],
    "ns_steps": [0, 101, 2.5],
    "ns_coefficients": [
        "other",
        (1, 2),
        [],
        [(1, 2, 3), (1, 2)],
        (1, 2, np.inf),
        3,
        [(1, 2, 3)] * 2,
    ],
    "ns_dtype": ["int8", np.int32, 16, []],
    "lr_scaling": ["rms_norm"],
    "normuon": ["maybe"],
    "cautious_weight_decay": [None],
    "momentum_dtype": ["float16", 16],
    "adamw_lr_ratio": [-1],
    "adamw_betas": [(0.9,), (0.9, 1), 0.9, "00"],
    "adamw_eps": [0],
    "adamw_weight_decay": [-1],
}


@pytest.mark.parametrize("name", OPTION_NAMES)
def test_invalid_value_error_names_option(name):
    for value in INVALID_VALUES[name]:
        with pytest.raises(ValueError, match=f"^{name} "):
            Options.checked({"lr": 1, name: value})


@pytest.mark.parametrize(
    ("name", "argument", "expected"),
    [
        ("tau", "1e-6", 1e-6),
        ("tau", "inf", np.inf),
        ("lr", np.float32(0.5), 0.5),
        ("nesterov", "False", False),
        ("nesterov", np.True_, True),
        ("check_every", "8", 8),
        ("ns_dtype", np.float16, "float16"),
        ("ns_dtype", np.dtype("float64"), "float64"),
        ("adamw_betas", ["0.8", 0.9], (0.8, 0.9)),
        ("ns_coefficients", np.array([1.5, -0.5, 0]), ((1.5, -0.5, 0.0),)),
    ],
)
def test_values_are_parsed_to_builtin_types(name, argument, expected):
    value = getattr(Options.checked({"lr": 1, name: argument}), name)
    assert (value, type(value)) == (expected, type(expected))


def test_unknown_or_missing_option_error_names_option():
    with pytest.raises(ValueError, match="no option 'momentun'"):
        Options.checked({"lr": 1, "momentun": 0.5})
    with pytest.raises(ValueError, match="lr must be specified"):
        Options.checked({})
