"""Every key of a saved state. docs/checkpoints.md describes the format.

These strings, and their order, are the file format. Python names elsewhere may change freely.
Options are stored under their public names.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

FORMAT_VERSION = 3


class MatrixKey(NamedTuple):
    """The stored keys of one field of `MatrixState`."""

    per_parameter: str  # in torch, NumPy and CuPy
    per_model: str  # in optax's `tracker`, and after FLAT_MATRIX_PREFIX in MLX and Keras
    since_format: int


#: By field. Keras stores arrays by index, in this order.
MATRIX_KEYS = {
    "tau": MatrixKey("tau", "tau", 1),
    "norm_threshold": MatrixKey("credit", "norm_limit", 1),
    "gap": MatrixKey("gap", "gap", 1),
    "passed": MatrixKey("passed", "passed", 1),
    "step": MatrixKey("step", "step", 1),
    "orthogonalized_count": MatrixKey("orthogonalized", "orthogonalized", 1),
    "fallback_count": MatrixKey("plain", "plain", 1),
    "norm": MatrixKey("norm", "norm", 3),
    "is_gap_test_pending": MatrixKey("due", "due", 3),
    "norm_growth_count": MatrixKey("votes", "votes", 3),
    "fallback_probe_count": MatrixKey("still_looks", "still_looks", 3),
    "has_retried": MatrixKey("had_trial", "had_trial", 3),
    "cumulative_decay": MatrixKey("shrinkage", "shrinkage", 3),
}

# torch, NumPy and CuPy save one dict per parameter.
ParameterState: TypeAlias = dict[str, Any]
MOMENTUM = "momentum"
EXP_AVG = "exp_avg"
EXP_AVG_SQ = "exp_avg_sq"
STEP = "step"
VARIANCE = "output_moment"
COMPENSATION = "remainder"
GRADIENT_FRACTION = "usual_share"
PER_PARAMETER_MATRIX_KEYS = {field: key.per_parameter for field, key in MATRIX_KEYS.items()}
#: By key, the field of `MatrixState` or of the pure step's `State` with the same meaning.
PER_PARAMETER_FIELDS = {key: field for field, key in PER_PARAMETER_MATRIX_KEYS.items()}
PER_PARAMETER_FIELDS |= dict.fromkeys((EXP_AVG_SQ, VARIANCE), "second_moments")
COUNT_KEYS = (STEP, "orthogonalized", "plain")
#: Each of these is initialized when it is first needed.
OPTIONAL_KEYS = (COMPENSATION, VARIANCE)
#: The arrays that have their parameter's shape.
LARGE_KEYS = (MOMENTUM, EXP_AVG, EXP_AVG_SQ, COMPENSATION)
#: The small arrays, which an optimizer keeps in memory as views of flat buffers.
FLAT_BUFFER_KEYS = frozenset((*PER_PARAMETER_MATRIX_KEYS.values(), GRADIENT_FRACTION, VARIANCE))
PARAM_STATE_KEYS = frozenset((*LARGE_KEYS, *FLAT_BUFFER_KEYS))
SKIPPED_STEPS = "skipped_steps"

# optax, MLX and Keras save the arrays of the pure step. Each table is by field.
METRIC_KEYS = {"lrs": "rates", "weight_rms": "weight_rms", "update_ratio": "update_ratio"}
MODEL_GRADIENT_FRACTIONS = "usual_shares"
#: The arrays that belong to the whole model, except its step count, in their stored order.
MODEL_KEYS = {field: key.per_model for field, key in MATRIX_KEYS.items()}
MODEL_KEYS |= {"grad_fractions": MODEL_GRADIENT_FRACTIONS} | METRIC_KEYS
#: In MLX and Keras, each is followed by "_" and the tensor's index.
FLAT_TENSOR_KEYS = {
    "momenta": "momentum",
    "second_moments": "second_moment",
    "compensations": "remainder",
}
FLAT_MATRIX_PREFIX = "tracker_"
FLAT_STEPS_TAKEN = "steps_taken"
#: optax keeps the routes under this and the format version, where `jit` cannot hide the version.
OPTAX_ROUTES_PREFIX = "mimuon_format_"
#: A loader that is given an older checkpoint misses these keys, so its error shows the fix.
OPTAX_ROUTES = (
    f"{OPTAX_ROUTES_PREFIX}{FORMAT_VERSION} (load an older state with mimuon's restore_older)"
)
TORCH_ROUTE = "route (to load a checkpoint that lacks it, set allow_partial_load=True)"

#: By attribute, the keys in a pickled NumPy or CuPy optimizer.
PICKLED_ATTRIBUTE_KEYS = {
    "_options": "_options",
    "_params": "_weights",
    "_routes": "_routes",
    "_states": "_states",
    "_counters": "_ledger",
}
