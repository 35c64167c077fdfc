"""Views of tensors as matrices, and the units in which a step processes them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from ..arrays import Array, Arrays, Scalars
from ..routing.route import Route
from .cost import count_matrices_per_bucket

if TYPE_CHECKING:
    from ..linalg.variants import NewtonSchulzVariant


@dataclass(frozen=True)
class MatrixView:
    """Consecutive matrices of one tensor: one part of its split, over a range of its stack."""

    tensor_index: int
    part_index: int
    start: int  # the index of its first matrix within the tensor
    count: int
    shape: tuple[int, int]  # in the tensor's own order of axes, so that nothing is transposed
    outputs_first: bool
    # The view is the tensor reshaped, indexed and permuted by these. None omits that operation.
    unfolded_shape: tuple[int, ...] | None
    index: tuple[slice, ...] | None
    axis_order: tuple[int, ...] | None

    @property
    def is_whole(self) -> bool:
        """Whether the view is the tensor itself."""
        return not (self.unfolded_shape or self.index or self.axis_order)

    def apply(self, xp: Any, x: Array) -> Array:
        """Return its elements, with the stack's axes first, then the rows', then the columns'.

        No axes are merged, so in libraries that have views the result is always one.
        """
        if self.unfolded_shape:
            x = xp.reshape(x, self.unfolded_shape)
        if self.index:
            x = x[(*self.index, ...)]
        return xp.permute_dims(x, self.axis_order) if self.axis_order else x

    def to_stack(self, xp: Any, x: Array) -> Array:
        """Return its elements in the shape (count, *shape), which may be a copy."""
        return xp.reshape(self.apply(xp, x), (self.count, *self.shape))


class Regions(NamedTuple):
    """The parts of a tensor group's arrays that one call of an elementwise primitive covers."""

    indices: Sequence[int]  # of each region's tensor
    #: For each region, a function from its tensor to a view. None if all are whole tensors.
    selectors: Sequence[Callable[[Array], Array]] | None = None
    views: Sequence[MatrixView] = ()  # if the regions are the views of one bucket

    def select(self, arrays: Arrays) -> list[Array]:
        """Return each region of `arrays`, which has an entry per tensor."""
        if self.selectors is None:
            return [arrays[index] for index in self.indices]
        return [select(arrays[index]) for index, select in zip(self.indices, self.selectors)]

    def select_scalars(self, scalars: Scalars) -> Scalars:
        """Return the value for each region, or the one value that all tensors share."""
        return [scalars[index] for index in self.indices] if isinstance(scalars, list) else scalars


class Bucket(NamedTuple):
    """Views of one shape, or a few small ones that are padded to the first one's."""

    views: tuple[MatrixView, ...]
    matrix_indices: list[int]  # among all matrices of the tensor group
    index_array: Array  # the same, on the device
    ns_variant: NewtonSchulzVariant
    chunk_size: int  # how many of its matrices fit the workspace at once
    #: The views form one stack of equal size per key. Only a JAX mesh gives several keys.
    sharding_keys: list[Hashable]
    workspace: dict[Any, Any]  # what the backend keeps for its temporaries; shared by all buckets
    cache: dict[str, Any]  # what the backend keeps for this bucket alone


class BucketGroup(NamedTuple):
    """Buckets whose directions are in memory at once.

    If `routes` is None, there is one bucket, and each direction is one of its views. Otherwise each
    direction is a whole tensor, in the order of `routes`, which maps a view's `tensor_index`.
    """

    buckets: Sequence[Bucket]
    regions: Regions
    routes: Mapping[int, Route] | None

    def split_directions(self, xp: Any, directions: Arrays) -> list[Arrays]:
        """Return, for each bucket, an array per view."""
        if self.routes is None:
            return [directions]
        by_tensor = dict(zip(self.routes, directions))
        return [
            [view.apply(xp, by_tensor[view.tensor_index]) for view in bucket.views]
            for bucket in self.buckets
        ]

    def merge_updates(self, xp: Any, updates: Sequence[Arrays]) -> Arrays:
        """Invert `split_directions`."""
        if self.routes is None:
            return updates[0]
        by_tensor = defaultdict(list)
        for bucket, arrays in zip(self.buckets, updates):
            for view, x in zip(bucket.views, arrays):
                by_tensor[view.tensor_index].append((view, x))
        return [_assemble_tensor(xp, route, by_tensor[i]) for i, route in self.routes.items()]


@lru_cache(maxsize=2**13)  # a pure step that runs eagerly asks again on every step
def make_matrix_views(
    tensor_index: int, route: Route, bucket_bytes: int | None = None
) -> tuple[MatrixView, ...]:
    """Return a tensor's views, in the order of its matrices.

    With `bucket_bytes`, a stack is sliced along its first axis so that each view fits a bucket.
    """
    return tuple(_iterate_views(tensor_index, route, bucket_bytes))


def _iterate_views(
    tensor_index: int, route: Route, bucket_bytes: int | None
) -> Iterator[MatrixView]:
    layout, unfolded_shape = _unfold_split(route)

    def get_axes(label: str) -> list[int]:
        return [axis for axis, role in enumerate(layout) if role == label]

    stack_axes, out_axes, in_axes = map(get_axes, ("stack", "out", "in"))
    outputs_first = out_axes[0] < in_axes[0]
    order = stack_axes + (out_axes + in_axes if outputs_first else in_axes + out_axes)

    # A slice is one index of the first stack axis. With several such axes it has many matrices.
    slice_count = route.shape[route.get_axes("stack")[0]] if stack_axes else 1
    matrices_per_slice = route.get_size("stack") // slice_count

    for part_index, (outputs, inputs) in enumerate(route.parts):
        index = [slice(None)] * len(layout)
        if route.split:
            offset = sum(route.split[:part_index])
            bounds = offset, offset + route.split[part_index]
            index[_get_split_axis(route)] = slice(*(x // route.split_unit for x in bounds))
        slices_per_view = slice_count
        if bucket_bytes is not None:
            max_count = count_matrices_per_bucket((outputs, inputs), bucket_bytes)
            slices_per_view = max(1, max_count // matrices_per_slice)
        is_sliced = slices_per_view < slice_count

        for start in range(0, slice_count, slices_per_view):
            stop = min(start + slices_per_view, slice_count)
            if is_sliced:
                index[stack_axes[0]] = slice(start, stop)
            yield MatrixView(
                tensor_index=tensor_index,
                part_index=part_index,
                start=(part_index * slice_count + start) * matrices_per_slice,
                count=(stop - start) * matrices_per_slice,
                shape=(outputs, inputs) if outputs_first else (inputs, outputs),
                outputs_first=outputs_first,
                unfolded_shape=unfolded_shape,
                index=tuple(index) if route.split or is_sliced else None,
                axis_order=tuple(order) if order != sorted(order) else None,
            )


def _unfold_split(route: Route) -> tuple[tuple[str, ...], tuple[int, ...] | None]:
    """Return the layout and shape in which each part of a split is one slice, or None if none.

    Take sizes (32, 8, 8), repeated twice: the 96 outputs lie as 32, 8, 8, 32, 8, 8. Their axis is
    unfolded into two of (2, 48). The parts are then [:, :32], [:, 32:40] and [:, 40:].
    """
    if not route.split:
        return route.layout, None
    axis = route.get_axes("out")[0]
    period = sum(route.split) // route.split_unit
    layout = (*route.layout[:axis], "out", *route.layout[axis:])
    return layout, (*route.shape[:axis], route.repeat, period, *route.shape[axis + 1 :])


def _get_split_axis(route: Route) -> int:
    """Return the axis of the unfolded tensor along which its parts lie."""
    return route.get_axes("out")[0] + 1


def _assemble_tensor(xp: Any, route: Route, pairs: Sequence[tuple[MatrixView, Array]]) -> Array:
    """Invert `MatrixView.apply`, given all the views of a tensor."""
    parts = []
    ordered = sorted(pairs, key=lambda pair: pair[0].start)
    for _, part in groupby(ordered, key=lambda pair: pair[0].part_index):
        (view, *_), slices = zip(*part)
        x = xp.concat(slices) if len(slices) > 1 else slices[0]
        if view.axis_order:
            x = xp.permute_dims(x, tuple(map(view.axis_order.index, range(x.ndim))))
        parts.append(x)
    if not route.split:
        return parts[0]
    return xp.reshape(xp.concat(parts, axis=_get_split_axis(route)), route.shape)
