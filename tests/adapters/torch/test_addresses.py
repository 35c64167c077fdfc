"""Memory comparison on devices whose `data_ptr()` is an address, and on those where it is not."""

import numpy as np
import pytest
import torch
from torch import nn

from mimuon.adapters.torch import MiMuon
from mimuon.backends.torch.addresses import find_overlapping_pairs


class FakeMpsTensor(torch.Tensor):
    """As on MPS, `data_ptr()` is a buffer handle plus the offset in that buffer."""

    device = torch.device("mps")

    def data_ptr(self):
        return self.handle + self.storage_offset() * self.itemsize


def make_mps_tensor(handle, start, stop):
    tensor = torch.empty(1000, dtype=torch.bfloat16)[start:stop].as_subclass(FakeMpsTensor)
    tensor.handle = handle
    return tensor


def test_overlap_on_mps_is_found_only_within_one_storage():
    tensors = [
        make_mps_tensor(4096, 0, 500),
        make_mps_tensor(4160, 0, 500),
        make_mps_tensor(4096, 500, 1000),
        make_mps_tensor(4160, 499, 600),
    ]
    assert list(find_overlapping_pairs(tensors)) == [(1, 3)]


def test_overlap_between_two_cpu_storages_is_rejected_in_half_precision():
    array = np.ones((6, 4), np.float16)
    params = [nn.Parameter(torch.from_numpy(rows)) for rows in (array[:4], array[3:])]
    for param in params:
        param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match="share memory"):
        MiMuon(params, lr=0.02).step()
