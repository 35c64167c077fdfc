"""Checks that the ranks that share parameters will issue the same collectives in a step.

The number and size of those collectives follow from each parameter's description. Every step
starts with one all-reduce of a fixed size, which compares a hash of the descriptions.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mimuon_core.arrays import get_working_dtype_name
from mimuon_core.checkpoint import schema
from mimuon_core.checkpoint.schema import ParameterState
from mimuon_core.linalg.variants import get_iteration_dtype
from mimuon_core.options import PLAN_OPTIONS, Options
from mimuon_core.routing.route import Route, is_named

from ...inplace import InPlaceBackend
from .. import get_backend
from .collectives import Collectives
from .sharding import is_sharded

#: A parameter's label, and the values that must be equal on all ranks, by name.
Description: TypeAlias = tuple[str, dict[str, Any]]

MISMATCH_HINT = (
    "Ranks that share parameters must pass MiMuon the same parameters in the same order, with the "
    "same routes and options, and must all load a checkpoint. If a route differs, set it with "
    "adamw=[...] or layout={...}."
)


class Status(IntEnum):
    """A rank's status before a step. The ranks reduce it by maximum."""

    IDLE = 0  # the step only creates the optimizer state
    ACTIVE = 1
    MISMATCH = 2


def describe_parameter(
    route: Route, options: Options, param: Any, state: ParameterState
) -> Description:
    """Return the values that determine which collectives are issued for `param`."""
    fields: dict[str, Any] = {
        "name": route.name if is_named(route.name) else None,
        "shape": route.shape,
        "dtype": param.dtype,
        "placements": param.placements if is_sharded(param) else None,
        "is_trained": schema.STEP in state or param.requires_grad or param.grad is not None,
        "algorithm": route.algorithm,
    }
    if route.layout:
        fields |= {"layout": " ".join(route.layout), "split": (route.split, route.repeat)}
        for name in PLAN_OPTIONS:
            value = getattr(options, name)
            fields[name] = "tensor" if isinstance(value, Tensor) else value
        backend = get_backend(param.device)  # the default ns_dtype depends on the GPU model
        working_dtype = backend.get_dtype(get_working_dtype_name(param.dtype))
        fields["ns_dtype"] = get_iteration_dtype(backend, options, working_dtype)
    return route.label, fields


class PlanCheck:
    """The plan consistency check among the ranks of one `Collectives`."""

    def __init__(self, backend: InPlaceBackend, collectives: Collectives) -> None:
        self.backend = backend
        self._collectives = collectives
        self._descriptions: list[Description] = []
        self._initial_step_count = 0
        self._has_passed = False
        # The hash with its negation, and the last all-reduced message.
        self._digests = self._result = torch.empty(0)

    def set_parameters(
        self, descriptions: Sequence[Description], sharded_states: Sequence[ParameterState]
    ) -> None:
        """Set the descriptions that later checks compare.

        Args:
            sharded_states: The states of the sharded parameters. Their matrices' step counts decide
                which collectives are issued. Only the initial counts are compared, since they then
                advance together.
        """
        if not self._has_passed:
            steps = [
                state.get(schema.STEP, 0) for state in sharded_states if schema.MOMENTUM in state
            ]
            self._initial_step_count = max(
                (int(torch.as_tensor(x).max()) for x in steps), default=0
            )
        state_description = "optimizer state", {"step": self._initial_step_count}
        self._descriptions = [*descriptions, state_description]
        text = repr([fields for _, fields in self._descriptions])
        digest = zlib.crc32(text.encode()) >> 1
        self._digests = self.backend.make_constant([digest, -digest], torch.int32)

    def reduce_status(self, status: Tensor, *, will_read: bool) -> Tensor:
        """Return the maximum status, or MISMATCH if the hashes differ. Does not synchronize.

        Args:
            status: An int32 tensor of shape (1,).
            will_read: Whether this rank reads the result, and so would call `describe_mismatch`.
        """
        with self.backend.use_device():
            skips_read = self._digests.new_full((1,), not will_read)
            message = torch.cat([self._digests, skips_read, self.backend.to_device(status)])
            self._result = self._collectives.reduce_max(message)
            max_digest, negated_min_digest, _, status = self._result.split(1)
            return status.masked_fill(max_digest != -negated_min_digest, Status.MISMATCH)

    def mark_passed(self) -> None:
        self._has_passed = True

    def describe_mismatch(self) -> str | None:
        """Return the first difference, or None unless all ranks have read a hash mismatch."""
        max_digest, negated_min_digest, skips_read, _ = self._result.tolist()
        if max_digest == -negated_min_digest or skips_read:
            return None
        with self.backend.use_device():
            descriptions_by_rank = self._collectives.gather_objects(self._descriptions)
        (first_rank, expected), *other_ranks = descriptions_by_rank.items()
        for rank, actual in other_ranks:
            if len(actual) != len(expected):
                counts = len(expected) - 1, len(actual) - 1
                return f"rank {first_rank} shares {counts[0]} parameters, rank {rank} {counts[1]}"
            for (label, expected_fields), (_, fields) in zip(expected, actual):
                for name, value in expected_fields.items():
                    if fields[name] != value:
                        return (
                            f"the {label} has {name}={value!r} on rank {first_rank}, but "
                            f"{name}={fields[name]!r} on rank {rank}"
                        )
        return None
