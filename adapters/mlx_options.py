"""The MLX adapter's options, which are stored in its state once they are assigned or scheduled.

`mx.compile` takes the state as an input, and retraces only when a shape in it changes. An option
that accepts a schedule is therefore stored as a scalar array. All other options are stored as JSON,
which is padded to a greater length at every assignment to force a retrace.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import mlx.core as mx

from mimuon_core.options import SCHEDULABLE_OPTIONS, Options

from .serialization import make_load_error, require_keys
from .state_validation import require_valid_values

Schedule: TypeAlias = Callable[[mx.array], mx.array]
StateDict: TypeAlias = dict[str, Any]

#: The state's key for each option that accepts a schedule.
_ARRAY_KEYS = {name: "learning_rate" if name == "lr" else name for name in SCHEDULABLE_OPTIONS}
_JSON_KEY = "options"
OPTION_KEYS = frozenset({_JSON_KEY, *_ARRAY_KEYS.values()})


class OptionStore:
    """The options of one optimizer. Methods that take `state` may modify that dict in place.

    Attributes:
        options: The values as last assigned. Those of scheduled options are outdated.
        schedules: The schedule of each option that has one.
        is_compiled: Whether `mx.compile` has traced a step. The optimizer sets it.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.schedules: dict[str, Schedule] = {}
        self.is_compiled = False
        self._json_options: dict[str, Any] = {}

    def get(self, state: StateDict, name: str) -> Any:
        """Return an option's current value."""
        return state[_ARRAY_KEYS[name]] if name in self.schedules else getattr(self.options, name)

    def set(
        self, state: StateDict, name: str, value: Any, validate: Callable[[Options], None]
    ) -> None:
        """Assign a value or a schedule, unless it is invalid or `validate` raises."""
        is_schedule = name in _ARRAY_KEYS and callable(value)
        current_value = value(state["step"]) if is_schedule else value
        options = self.options.replace_checked(**{name: current_value})
        validate(options)
        is_changed, self.options = options != self.options, options
        was_schedule = self.schedules.pop(name, None) is not None
        if is_schedule:
            self.schedules[name] = value

        parsed_value = getattr(options, name)
        if name in _ARRAY_KEYS and parsed_value is not None:
            state[_ARRAY_KEYS[name]] = mx.array(parsed_value)
            if self.is_compiled and (is_schedule or was_schedule):
                self._write_json(state)  # force a retrace: the compiled step has the old schedule
        elif is_changed:
            state.pop(name, None)
            self._json_options[name] = parsed_value
            self._write_json(state)

    def load(self, old_state: StateDict, state: StateDict) -> None:
        """Load the options from `state`, or raise ValueError before anything changes.

        Earlier assignments and schedules are kept, unless `state` has a value for that option.
        """
        require_keys(state, "learning_rate")
        require_valid_values("lr", "learning_rate", None, state["learning_rate"])
        saved_options = _read_json(state)
        scalar_options = {
            name: state[key].item() for name, key in _ARRAY_KEYS.items() if key in state
        }
        new_values = self._json_options | saved_options | scalar_options | {"lr": 0}
        self.options = self.options.replace_checked(**new_values)
        self._json_options |= saved_options
        for key in old_state.keys() & _ARRAY_KEYS.values():
            state.setdefault(key, old_state[key])
        if self._json_options != saved_options:
            self._write_json(state)

    def prepare_step(self, state: StateDict) -> Options:
        """Evaluate the schedules, and return the options of the next step."""
        for name, schedule in self.schedules.items():
            state[_ARRAY_KEYS[name]] = schedule(state["step"])
        arrays = {name: state[key] for name, key in _ARRAY_KEYS.items() if key in state}
        options = replace(self.options, **arrays)
        return replace(options, criterion="norm") if self.uses_norm_criterion() else options

    def uses_norm_criterion(self) -> bool:
        """Return whether the criterion is overridden to "norm".

        A compiled step cannot branch, so it would run the eigensolver at every step, although
        tau="auto" rarely needs a gap test.
        """
        options = self.options
        is_default = options.criterion == "gap" and options.method == "newton_schulz"
        return self.is_compiled and is_default and options.is_auto and not options.check_every

    def _write_json(self, state: StateDict) -> None:
        length = len(state.get(_JSON_KEY, ())) + 1
        state[_JSON_KEY] = encode_text(json.dumps(self._json_options).ljust(length))


def encode_text(text: str) -> mx.array:
    """Return the text as an array of bytes, which `mx.save_safetensors` can save."""
    return mx.array(list(text.encode()), mx.uint8)


def _read_json(state: StateDict) -> dict[str, Any]:
    try:
        return json.loads(bytes(state[_JSON_KEY].tolist())) if _JSON_KEY in state else {}
    except (TypeError, ValueError):
        raise make_load_error(f"its {_JSON_KEY!r} cannot be read") from None
