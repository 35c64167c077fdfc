"""The optimizer's options, with their defaults, parsing and validation."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from .arrays import FLOAT_NAMES, Scalar, get_dtype_name, is_constant
from .backend import Backend
from .linalg.coefficients import NAMED_SCHEDULES, Schedule

MAX_NS_STEPS = 100


@dataclass(frozen=True)
class Options:
    """The hyperparameters of a step, which docs/options.md describes.

    The constructor does not validate its arguments; `Options.checked` does.

    Example:
        >>> from mimuon_core import Options
        >>> options = Options.checked({"lr": "0.02", "nesterov": "true"})
        >>> options.lr, options.nesterov, options.tau
        (0.02, True, 'auto')
        >>> Options.checked({"lr": 0.02, "momentum": 1})
        Traceback (most recent call last):
        ValueError: momentum must be a number in [0, 1), not 1.
    """

    lr: Scalar
    momentum: Scalar = 0.95
    weight_decay: Scalar = 0.0
    tau: Scalar = "auto"
    tau_ratio: Scalar = 0.005
    fallback_rate: Scalar = 1.0
    criterion: str = "gap"
    check_every: Scalar = None
    nesterov: bool = False
    method: str = "newton_schulz"
    ns_steps: Scalar = 5
    ns_coefficients: str | Schedule = "jordan"
    ns_dtype: str | None = None
    lr_scaling: str = "none"
    normuon: bool = False
    cautious_weight_decay: bool = False
    momentum_dtype: str | None = None
    adamw_lr_ratio: Scalar = None
    adamw_betas: tuple[Scalar, Scalar] = (0.9, 0.95)
    adamw_eps: Scalar = 1e-8
    adamw_weight_decay: Scalar = 0.0

    @classmethod
    def checked(
        cls, values: Mapping[str, Any], is_dynamic: Callable[[Any], bool] = lambda value: False
    ) -> Options:
        """Parse and validate `values`, and return them as options of built-in Python types.

        Args:
            values: Options by name. Strings are parsed, so that values may come from YAML or a
                command line.
            is_dynamic: Returns whether a value is traced or on a GPU. Such values are not read,
                and are stored unchanged.

        Raises:
            ValueError: An option is unknown or invalid, or `lr` is missing.
        """
        if unknown := [name for name in values if name not in OPTION_NAMES]:
            raise ValueError(f"There is no option {unknown[0]!r}. The options are {OPTION_NAMES}.")
        if "lr" not in values:
            raise ValueError("lr must be specified; 0.02 is a typical learning rate.")
        options = cls(**{name: parse_option(name, x, is_dynamic) for name, x in values.items()})
        triples, step_count = options.ns_coefficients, options.ns_steps
        is_per_step = isinstance(triples, tuple) and len(triples) > 1
        if is_per_step and isinstance(step_count, int) and step_count != len(triples):
            raise ValueError(
                f"ns_coefficients has {len(triples)} triples but ns_steps is {step_count}. "
                f"Pass ns_steps={len(triples)}, or one triple for all steps."
            )
        return options

    @classmethod
    def from_mapping(
        cls, values: Mapping[str, Any], is_dynamic: Callable[[Any], bool] = lambda value: False
    ) -> Options:
        """Call `checked`, ignoring the keys of `values` that are not options."""
        option_values = {name: values[name] for name in OPTION_NAMES if name in values}
        return cls.checked(option_values, is_dynamic)

    def replace_checked(self, **changes: Any) -> Options:
        """Return a copy with `changes` applied. Raises ValueError if one is invalid."""
        return self.checked(vars(self) | changes)

    @property
    def is_auto(self) -> bool:
        """Whether tau is "auto"."""
        return isinstance(self.tau, str)

    @property
    def gap_test_interval(self) -> Scalar:
        """The number of steps between scheduled gap tests, or 0 if none is scheduled."""
        if self.check_every is not None:
            return self.check_every
        return 0 if self.is_auto else 1

    @property
    def is_gap_test_disabled(self) -> bool:
        """Whether tau is 0 (Muon) or inf (momentum SGD), which need no gap test."""
        return is_constant(self.tau, 0) or is_constant(self.tau, math.inf)

    @property
    def has_fixed_tau(self) -> bool:
        """Whether tau is a number that needs gap tests."""
        return not (self.is_auto or self.is_gap_test_disabled)

    @property
    def needs_solver(self) -> bool:
        """Whether a gap test runs an eigensolver on the momentum."""
        return self.criterion == "gap" or self.method == "svd"

    @property
    def runs_gap_test_every_step(self) -> bool:
        """Whether every step runs the gap test on every matrix, so that it needs no branch."""
        return self.method == "svd" or is_constant(self.gap_test_interval, 1)

    def to_adamw_options(self) -> Options:
        """Return a copy whose `lr` and `weight_decay` are those of the AdamW parameters."""
        ratio = self.adamw_lr_ratio
        if ratio is None:
            ratio = 1.0 if self.lr_scaling == "match_rms_adamw" else 0.05
        return replace(self, lr=self.lr * ratio, weight_decay=self.adamw_weight_decay)

    def require_support(self, backend: Backend) -> None:
        """Raise ValueError if `backend` does not support `ns_dtype` or `momentum_dtype`."""
        if self.ns_dtype == "float64" and not backend.has_float64:
            raise ValueError(
                "ns_dtype='float64' is unsupported: this device lacks float64. Use 'float32'."
            )
        for name in {self.ns_dtype, self.momentum_dtype} - {None, "float64"}:
            backend.get_dtype(str(name))


OPTION_NAMES = tuple(field.name for field in fields(Options))
#: Options that accept a schedule, in frameworks whose schedules are functions of the step count.
SCHEDULABLE_OPTIONS = ("lr", "momentum", "weight_decay", "adamw_lr_ratio", "adamw_weight_decay")
#: Options that determine which arrays a state contains.
STATE_OPTIONS = ("normuon", "momentum_dtype")
#: Matrices with equal values of these options share buckets, regardless of lr, decay and momentum.
PLAN_OPTIONS = tuple(
    name
    for name in OPTION_NAMES
    if name not in ("lr", "weight_decay", "momentum") and not name.startswith("adamw_")
)


def get_recommended_lr_multiplier(
    adamw_lr: float, step_count: int = 1, epoch_count: float = 1
) -> float:
    """Return the matrices' learning rate over AdamW's, for fine-tuning with "match_rms_adamw".

    The constants come from the measurements in docs/fine-tuning.md. The target learning rate is
    5e-3 for up to 48 steps, and inversely proportional to `step_count` beyond that. Its ratio to
    `adamw_lr` is clamped to [4, 25]. Repeated data is memorized sooner, so the ratio is then
    divided by the square root of `epoch_count`, down to 2, where MiMuon is about as fast as AdamW.

    Example:
        >>> get_recommended_lr_multiplier(1e-4)
        25.0
        >>> get_recommended_lr_multiplier(1e-4, step_count=1000, epoch_count=4)
        2.0
    """
    target_lr = 5e-3 * (48 / max(48, step_count))
    multiplier = min(25.0, max(4.0, target_lr / adamw_lr)) if adamw_lr else 25.0
    return max(2.0, multiplier / math.sqrt(max(1, epoch_count)))


def parse_option(name: str, value: Any, is_dynamic: Callable[[Any], bool]) -> Any:
    """Return the parsed `value`, or `value` itself if it is dynamic. Raises ValueError."""
    parse, expected = _RULES[name]
    try:
        return value if _has_dynamic_value(value, is_dynamic) else parse(value)
    except (TypeError, ValueError, KeyError, RuntimeError):
        raise ValueError(f"{name} must be {expected}, not {value!r}.") from None


def _has_dynamic_value(value: Any, is_dynamic: Callable[[Any], bool]) -> bool:
    return is_dynamic(value) or (isinstance(value, tuple) and any(map(is_dynamic, value)))


def _make_number_parser(is_valid: Callable[[float], bool]) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        if isinstance(value, bool) or not is_valid(float(value)):
            raise ValueError
        return float(value)

    return parse


def _make_count_parser(max_value: int) -> Callable[[Any], int]:
    parse = _make_number_parser(lambda x: 1 <= x <= max_value and x.is_integer())
    return lambda value: int(parse(value))


def _parse_choice(value: Any, choices: Iterable[str]) -> str:
    return {choice: choice for choice in choices}[value]


def _make_choice_rule(*choices: str) -> tuple[Callable[[Any], str], str]:
    return partial(_parse_choice, choices=choices), " or ".join(map(repr, choices))


def _make_optional_parser(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else parse(value)


def _parse_tuple(
    length: int, parse: Callable[[Any], float], values: Iterable[Any]
) -> tuple[float, ...]:
    parsed = tuple(map(parse, values))
    if isinstance(values, str) or len(parsed) != length:
        raise ValueError
    return parsed


def _parse_tau(value: Any) -> float | str:
    return (
        value
        if isinstance(value, str) and value == "auto"
        else _make_number_parser(lambda x: x >= 0)(value)
    )


def _parse_bool(value: Any) -> bool:
    return {"true": True, "1": True, "false": False, "0": False}[str(value).lower()]


def _parse_coefficients(value: Any) -> Any:
    if isinstance(value, str):
        return _parse_choice(value, NAMED_SCHEDULES)
    triples = list(value)
    if not triples or isinstance(triples[0], str) or not isinstance(triples[0], Iterable):
        triples = [triples]
    return tuple(_parse_tuple(3, _make_number_parser(math.isfinite), triple) for triple in triples)


def _parse_non_negative(value: Any) -> float:
    """Parse a number >= 0. A linear schedule's last value may round to just below 0."""
    return max(0.0, _make_number_parser(lambda x: -1e-12 < x < math.inf)(value))


_NON_NEGATIVE_RULE = _parse_non_negative, "a finite number >= 0"
_parse_beta = _make_number_parser(lambda x: 0 <= x < 1)

#: For each option: its parser, which raises if the value is invalid, and the expected values.
_RULES: dict[str, tuple[Callable[[Any], Any], str]] = {
    "lr": _NON_NEGATIVE_RULE,
    "momentum": (_parse_beta, "a number in [0, 1)"),
    "weight_decay": _NON_NEGATIVE_RULE,
    "tau": (_parse_tau, "'auto' or a number >= 0"),
    "tau_ratio": (_make_number_parser(lambda x: 0 < x < 1), "a number in (0, 1)"),
    "fallback_rate": (_make_number_parser(lambda x: 0 < x <= 1), "a number in (0, 1]"),
    "criterion": _make_choice_rule("gap", "norm"),
    "check_every": (_make_optional_parser(_make_count_parser(2**31 - 1)), "an integer >= 1"),
    "nesterov": (_parse_bool, "True or False"),
    "method": _make_choice_rule("newton_schulz", "svd"),
    "ns_steps": (_make_count_parser(MAX_NS_STEPS), f"an integer from 1 to {MAX_NS_STEPS}"),
    "ns_coefficients": (
        _parse_coefficients,
        "'jordan', 'polar_express', a triple (a, b, c) or one triple per step",
    ),
    "ns_dtype": (
        _make_optional_parser(lambda value: _parse_choice(get_dtype_name(value), FLOAT_NAMES)),
        f"one of {', '.join(FLOAT_NAMES)}, as a name or a dtype",
    ),
    "lr_scaling": _make_choice_rule("none", "original", "spectral", "match_rms_adamw"),
    "normuon": (_parse_bool, "True or False"),
    "cautious_weight_decay": (_parse_bool, "True or False"),
    "momentum_dtype": (
        _make_optional_parser(
            lambda value: {"bfloat16": "bfloat16", "float32": None}[get_dtype_name(value)]
        ),
        "'bfloat16', or None for float32 (float64 with float64 parameters)",
    ),
    "adamw_lr_ratio": (_make_optional_parser(_parse_non_negative), "a finite number >= 0"),
    "adamw_betas": (lambda value: _parse_tuple(2, _parse_beta, value), "two numbers in [0, 1)"),
    "adamw_eps": (_make_number_parser(lambda x: 0 < x < math.inf), "a positive number"),
    "adamw_weight_decay": _NON_NEGATIVE_RULE,
}
