"""Replaces the Triton kernels by their memory traffic, so that they can be counted on meta tensors.

A test compares these byte counts with the loads and stores in Triton's interpreter.
"""

from contextlib import contextmanager
from unittest import mock

from mimuon.backends.torch import fused
from mimuon.backends.torch.kernels import symmetric
from mimuon.backends.torch.tensor_table import TensorTable

_MASTER_WEIGHT_BYTES = 8  # a read and a write of a float32, or of a parameter and its compensation


def count_bytes_per_element(kernel, table, arguments):
    """Return what a launch reads and writes per element, in a step with no fallback."""
    grad_bytes = table.param_dtype.itemsize
    match kernel.__name__, arguments:
        case "abs_max_kernel", _:
            return grad_bytes
        case "gradient_stats_kernel", _:
            return 2 * grad_bytes
        case "momentum_kernel", _:
            return grad_bytes + 8
        case "direction_kernel", (*_, stack, nesterov):
            return 4 + grad_bytes * nesterov + stack.itemsize
        case "param_kernel", (*_, stack, _, _, _):
            return stack.itemsize + _MASTER_WEIGHT_BYTES
        case "adamw_kernel", _:
            return grad_bytes + 16 + _MASTER_WEIGHT_BYTES
    raise ValueError(f"{kernel.__name__} has no byte count.")


@contextmanager
def mock_kernels(record_launch):
    """Call `record_launch(name, byte_count, arguments)` in place of each kernel launch."""
    element_counts, make_work_list = {}, TensorTable._make_work_list

    def make_counted_work_list(table, segments):
        work = make_work_list(table, segments)
        element_counts[id(work)] = sum(length for *_, length in segments)
        return work

    def launch_elementwise(kernel, table, work, *arguments):
        byte_count = element_counts[id(work)] * count_bytes_per_element(kernel, table, arguments)
        record_launch(kernel.__name__, byte_count, (table.addresses, work.chunks, *arguments))

    def launch_matmul(x, y, coefficients, is_polynomial):
        record_launch("symmetric_kernel", 0, (x, y, coefficients))
        return x.new_empty(len(x), x.shape[1], x.shape[1])

    with (
        mock.patch.object(TensorTable, "_make_work_list", make_counted_work_list),
        mock.patch.object(fused, "_launch_kernel", launch_elementwise),
        mock.patch.object(symmetric, "_launch_kernel", launch_matmul),
    ):
        yield
