"""Creates an optimizer's communicator from its process groups or its DDP wrapper."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mimuon.backends.torch.distributed.communicator import DistributedCommunicator

from .modules import unwrap_compiled


def make_communicator(
    model: nn.Module | None, process_group: Any, pipeline_group: Any
) -> DistributedCommunicator | None:
    """Return a communicator, or None if neither process group has more than one rank.

    Args:
        process_group: The ranks that are replicas. Defaults to the group of `model`'s DDP wrapper.
    """
    ignored_params = []
    if wrapper := _find_ddp_wrapper(model):
        named_params = wrapper.module.named_parameters()
        ignored_params = [
            param for name, param in named_params if name in wrapper.parameters_to_ignore
        ]
        process_group = process_group or wrapper.process_group
    replica_group = _drop_single_rank_group(process_group)
    pipeline_group = _drop_single_rank_group(pipeline_group)
    return (
        DistributedCommunicator(replica_group, ignored_params, pipeline_group)
        if replica_group or pipeline_group
        else None
    )


def _find_ddp_wrapper(model: nn.Module | None) -> DistributedDataParallel | None:
    # Lightning calls `configure_optimizers` on the unwrapped module; its trainer has the wrapper.
    wrapper = getattr(getattr(model, "_trainer", None), "model", None)
    for candidate in (model, wrapper):
        if isinstance(candidate, nn.Module):
            candidate = unwrap_compiled(candidate)
        if isinstance(candidate, DistributedDataParallel):
            return candidate
    return None


def _drop_single_rank_group(group: Any) -> Any:
    """Return `group` if it has more than one rank, and otherwise None."""
    return group if group is not None and torch.distributed.get_world_size(group) > 1 else None
