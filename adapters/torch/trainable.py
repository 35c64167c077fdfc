"""Detects parameters whose storage format the optimizer cannot update."""

from __future__ import annotations

import torch
from torch import nn

from mimuon_core.arrays import FLOAT_NAMES, get_dtype_name
from mimuon_core.routing import FLATTENED_PARAMS_HINT

_FLAT_SHARD_ATTRIBUTES = ("_is_flat_param", "_fsdp_flattened", "ds_id")  # set by FSDP1 and by ZeRO


def is_trainable(name: str, param: torch.Tensor) -> bool:
    """Return whether a step can update `param`, or False if it cannot and `param` is frozen.

    Raises:
        ValueError: If `param` is uninitialized, or has been flattened by FSDP1 or ZeRO.
        TypeError: If `param` is sparse or quantized, and requires a gradient.
    """
    if nn.parameter.is_lazy(param):
        raise ValueError(
            f"Parameter {name!r} has no shape yet. Run the model once, then construct MiMuon."
        )
    if any(hasattr(param, attribute) for attribute in _FLAT_SHARD_ATTRIBUTES):
        raise ValueError(f"Parameter {name!r} is a flattened shard. {FLATTENED_PARAMS_HINT}")

    if param.layout != torch.strided:
        message = "is sparse. MiMuon trains dense tensors: use .to_dense(), or freeze it"
    elif (storage_dtype := _get_storage_dtype(param)) not in (
        *FLOAT_NAMES,
        get_dtype_name(param.dtype),
    ):
        message = (
            f"is quantized: a {type(param).__name__} with storage dtype {storage_dtype}. MiMuon "
            "trains real floats: quantize after training, freeze it, or use another optimizer"
        )
    else:
        return True
    if param.requires_grad:
        raise TypeError(f"Parameter {name!r} {message}.")
    return False


def _get_storage_dtype(tensor: torch.Tensor) -> str:
    """Return the dtype of the stored values. A tensor subclass may report a different one."""
    if hasattr(tensor, "__tensor_flatten__"):
        attributes = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        attributes = list(vars(tensor).values())
    else:
        attributes = []
    inner_tensors = [x for x in attributes if isinstance(x, torch.Tensor)]
    if not inner_tensors:
        return get_dtype_name(tensor.dtype)
    # Scales have fewer elements than the values. A mask has as many, but is not floating-point.
    return _get_storage_dtype(max(inner_tensors, key=lambda x: (x.numel(), x.is_floating_point())))
