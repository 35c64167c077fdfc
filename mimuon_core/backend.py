"""The primitives that a step is written on, each with a default in the Array API alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import array_api_compat

from . import extensions, mixed_precision, rule
from .adamw import compute_adamw_update
from .arrays import (
    Array,
    Arrays,
    Scalar,
    Scalars,
    broadcast_scalars,
    get_dtype_name,
    get_working_dtype_name,
    is_constant,
)

if TYPE_CHECKING:
    from .options import Options
    from .planning.plan import Plan
    from .planning.views import Bucket, BucketGroup, MatrixView, Regions

T = TypeVar("T")
#: Takes a stack and a tree of arrays with an entry per matrix. Returns a stack and such a tree.
StackFunction: TypeAlias = Callable[[Array, Any], tuple[Array, Any]]

#: Buckets on a GPU are large enough to saturate it, and leave memory for the solver's workspace.
GPU_BUCKET_BYTES = 3 * 2**30
#: With one bucket's temporaries, a step with a gap test stays under 4 GiB.
GPU_SOLVER_BYTES = 3 * 2**30
#: Elementwise work, such as on master weights, then takes about 0.5 GiB of temporaries.
GPU_CHUNK_ELEMENTS = 2**25
#: A kernel launch is expensive, but more padding would move more bytes than torch's Muon does.
GPU_PADDING_COST = 3e10
#: cuSOLVER rejects a stack of more than about 23,000 matrices, even of shape (32, 32).
MAX_SOLVER_STACK = 2**13
#: The rounding errors of similar terms add up. A sequential float32 sum of more than this many is
#: too inexact for Newton-Schulz, which amplifies its error several hundred times.
MAX_SEQUENTIAL_SUM = 2**12
#: The same limit for a CPU's BLAS library, which accumulates in blocks.
MAX_BLAS_SUM = 2**15


class Tensors(NamedTuple):
    """The arrays of one tensor group in one step. Each list has an entry per tensor."""

    params: Arrays | None  # None if a pure step was not given them
    grads: Sequence[Array | None]
    momenta: Arrays  # AdamW's exp_avgs, for its tensors
    compensations: Sequence[Array | None] | None  # None if no parameter is in half precision
    exp_avg_sqs: Arrays = ()  # for AdamW's tensors alone
    step_counts: Arrays = ()  # likewise; scalars that do not count this step yet
    may_overlap: bool = False  # whether two parameters share memory
    table: Any = None  # their addresses on the device, for a backend with a `table_class`


class Normalized(NamedTuple):
    """A stack divided by each matrix's Frobenius norm."""

    stack: Array
    norm: Array  # shape (matrix_count,), in the input's dtype
    #: Shape (matrix_count, 1, 1). If given, `stack` is yet to be divided by it.
    divisor: Array | None = None


class Backend:
    """One array library on one device. Subclasses override what their library does better.

    A stack has the shape (matrix_count, m, n). No primitive synchronizes unless it says so. The
    defaults write into nothing and return their results; backends/inplace.py writes in place.

    Example:
        >>> import numpy as np
        >>> from mimuon_core import Backend
        >>> stack = np.array([[[3.0, 0.0], [0.0, 4.0]]])
        >>> backend = Backend.of(stack)
        >>> backend.compute_norm(stack).tolist()
        [5.0]
    """

    # Settings that the planner reads

    #: The default `ns_dtype` for parameters narrower than float64.
    iteration_dtype = "float32"
    #: Buckets are sized so that their temporaries take about this many bytes.
    bucket_bytes = 24 * 2**20
    #: The cost of computing eigenvectors, as a multiple of m³ flops. inf disables them.
    eigenvector_cost = 20.0
    #: The longest inner dimension of a float32 Gram matrix that serves several steps. They amplify
    #: its error further, so the default, for a sequential matmul, is low.
    max_matmul_length = MAX_SEQUENTIAL_SUM // 8
    #: Whether `symmetric_matmul` and `evaluate_matrix_polynomial` are exactly symmetric in float16.
    mirrors_symmetric_matmul = False
    #: Buckets of one `min_dim` share an eigensolver call while their inputs fit this many bytes.
    solver_bytes = 0
    #: Small matrices may be padded to share a bucket, up to this many flops.
    padding_cost = 0.0
    #: Whether the elementwise primitives accept a part of a tensor, and not only a whole one.
    accepts_views = False
    #: Whether `map_bucket` loops over chunks, so that one bucket can hold all matrices of a shape.
    loops_over_chunks = False
    #: Whether several devices share each bucket. Stacks of one shape are then joined, to fill them.
    joins_stacks = False

    def __init__(self, xp: Any, device: Any = None, *, on_host: bool, has_float64: bool) -> None:
        self.xp = xp
        self.device = device
        #: Whether this is a CPU whose values can be read without waiting.
        self.on_host = on_host
        self.has_float64 = has_float64

    @staticmethod
    def of(x: Array) -> Backend:
        """Return the default backend for any Array API array."""
        xp = array_api_compat.array_namespace(x)
        device = array_api_compat.device(x)
        return Backend(
            xp,
            device,
            on_host="cpu" in str(device).lower() and not array_api_compat.is_lazy_array(x),
            has_float64="float64"
            in xp.__array_namespace_info__().dtypes(device=device, kind="real floating"),
        )

    @property
    def rounds_float32_matmul(self) -> bool:
        """Whether float32 matmuls may lose precision now, as under autocast or TF32."""
        if not self.on_host:
            return True
        x = self.xp.full((1, 32, 32), 1 + 2**-14, dtype=self.xp.float32, device=self.device)
        return not self.is_statically_true(self.matmul(x, x) > 32)

    def get_symmetric_cost(self, dim_size: int) -> float:
        """Return the cost of `symmetric_matmul`, as a fraction of `matmul`'s."""
        return 1.0

    # The passes of a step over a tensor group

    def compute_abs_max(self, plan: Plan, tensors: Tensors) -> Array:
        """Return the largest gradient magnitudes, as a vector of `plan.dtype`.

        There is one for each of `plan.checked_indices`, and then for each matrix of
        `plan.checked_views`. It is not finite where an entry is not. Callers ask only whether it is
        0, and whether it would overflow a moment, so an override may return any positive number
        under 1e15 for another.
        """
        grads = tensors.grads
        stacks = (view.to_stack(self.xp, grads[view.tensor_index]) for view in plan.checked_views)
        return self._reduce_abs_max([grads[i] for i in plan.checked_indices], stacks, plan.dtype)

    def _reduce_abs_max(self, arrays: Arrays, stacks: Iterable[Array], dtype: Any) -> Array:
        xp = self.xp

        def reduce(x: Array, axis: tuple[int, ...] | None) -> Array:
            magnitudes = xp.abs(self.stop_gradient(x))
            if not self.on_host:  # `max` drops NaN on MPS, and for large arrays in JAX 0.10
                magnitudes = xp.where(xp.isnan(magnitudes), math.inf, magnitudes)
            return self.cast(xp.reshape(xp.max(magnitudes, axis=axis), (-1,)), dtype)

        return xp.concat([reduce(x, None) for x in arrays] + [reduce(x, (1, 2)) for x in stacks])

    def compute_gradient_stats(self, tensors: Tensors, dtype: Any) -> Array:
        """Return ⟨θ, g⟩ and ‖g‖² in the shape (2, tensor_count), with 0 for a missing gradient."""
        empty = self.xp.zeros((0,), dtype=dtype, device=self.device)
        pairs = list(zip(tensors.params or (), tensors.grads))
        params = [empty if grad is None else self.stop_gradient(param) for param, grad in pairs]
        grads = [empty if grad is None else self.stop_gradient(grad) for _, grad in pairs]
        return self.xp.stack(
            [self._compute_inner_products(x, grads, dtype) for x in (params, grads)]
        )

    def _compute_inner_products(self, arrays: Arrays, others: Arrays, dtype: Any) -> Array:
        """Return the inner product of each array with its counterpart, as one array of `dtype`."""
        xp, pairs = self.xp, zip(arrays, others)
        return xp.stack([xp.sum(self.cast(a, dtype) * self.cast(b, dtype)) for a, b in pairs])

    def update_momentum(
        self,
        tensors: Tensors,
        regions: Regions,
        beta: Scalars,
        options: Options,
        found_inf: Array | None,
    ) -> tuple[Arrays, Arrays | None]:
        """Update the momenta of these regions, unless the flag `found_inf` is set.

        Args:
            beta: The momentum coefficient, for all tensors or for each one of the group.
            options: Only `nesterov` is read.

        Returns:
            Each region's direction in the working dtype: M, or with Nesterov β·M + (1 − β)·g. And
            the new momenta, or None if they were written in place.
        """
        xp, directions, momenta = self.xp, [], []
        betas = broadcast_scalars(regions.select_scalars(beta))
        for index, coefficient in zip(regions.indices, betas):
            old = tensors.momenta[index]
            dtype = self.get_dtype(get_working_dtype_name(old.dtype))
            if tensors.params is not None:
                dtype = self.get_dtype(get_working_dtype_name(tensors.params[index].dtype))
            grad = self.cast(tensors.grads[index], dtype)
            if found_inf is not None:  # a coefficient of 1 keeps M without a second copy of it
                grad = xp.where(found_inf, xp.zeros_like(grad), grad)
                coefficient = self.cast(xp.zeros_like(found_inf, dtype=dtype) + coefficient, dtype)
                coefficient = xp.where(found_inf, 1.0, coefficient)
            new = rule.compute_momentum(self.cast(old, dtype), grad, coefficient)
            momenta.append(self.cast(new, old.dtype, must_round=old.dtype != dtype))
            direction = self.cast(momenta[-1], dtype)
            if options.nesterov:
                direction = rule.compute_momentum(direction, grad, coefficient)
            directions.append(direction)
        return directions, momenta

    def update_params(
        self,
        tensors: Tensors,
        regions: Regions,
        updates: Arrays,
        lr: Scalars,
        decay: Scalars,
        options: Options,
        found_inf: Array | None,
    ) -> list[tuple[Array, Array | None]] | None:
        """Apply `rule.compute_delta` to these regions, unless the flag `found_inf` is set.

        An infinite parameter stays so, and one in half precision is updated as its master weight.

        Args:
            updates: One per region. They may hold NaN if `found_inf` is set.
            lr: For all tensors or for each one of the group, as is `decay`.
            options: Only `cautious_weight_decay` is read.

        Returns:
            Each region's delta and new compensation, or None if they were applied in place.
        """
        results = []
        lrs, decays = (broadcast_scalars(regions.select_scalars(x)) for x in (lr, decay))
        for index, update, *coefficients in zip(regions.indices, updates, lrs, decays):
            old = tensors.compensations[index] if tensors.compensations else None
            delta, new = self._compute_delta(tensors, index, old, update, options, *coefficients)
            if found_inf is not None:
                delta = self.xp.where(found_inf, 0.0, delta)
                new = None if new is None else self.xp.where(found_inf, old, new)
            results.append((delta, new))
        return results

    def _compute_delta(
        self,
        tensors: Tensors,
        index: int,
        compensation: Array | None,
        update: Array,
        options: Options,
        lr: Scalar,
        decay: Scalar,
    ) -> tuple[Array, Array | None]:
        if tensors.params is None or (compensation is None and is_constant(decay, 0)):
            return -lr * update, None
        master = param = tensors.params[index]
        if compensation is not None:
            param = self.stop_gradient(param)
            master = mixed_precision.reconstruct_master_weight(self, param, compensation)
        # An infinite parameter would get its opposite added, which gives NaN.
        decayed = self.cast(self.zero_nonfinite(master), update.dtype)
        if options.cautious_weight_decay:
            decayed = extensions.mask_cautious_decay(self, decayed, update)
        delta = rule.compute_delta(decayed, update, lr, decay)
        if compensation is None:
            return delta, None
        grad: Array = tensors.grads[index]
        dtype = param.dtype if grad.dtype == param.dtype else delta.dtype
        target = self.stop_gradient(master + delta)
        rounded, compensation = mixed_precision.compute_rounded_delta(self, param, target, dtype)
        return self.attach_derivative(rounded, lambda x: self.cast(x, dtype), delta), compensation

    def update_adamw(
        self, tensors: Tensors, regions: Regions, options: Options, found_inf: Array | None
    ) -> list[tuple[Array, ...]] | None:
        """Take an AdamW step on these tensors, unless the flag `found_inf` is set.

        Args:
            options: With AdamW's own `lr` and `weight_decay`, as from `to_adamw_options`.

        Returns:
            Each tensor's delta, compensation, exp_avg and exp_avg_sq. Or None, if all these were
            applied in place, and the step counts incremented.
        """
        updates, moments = [], []
        for i in regions.indices:
            arrays = tensors.grads[i], tensors.momenta[i], tensors.exp_avg_sqs[i]
            step = tensors.step_counts[i] + 1
            betas, eps = options.adamw_betas, options.adamw_eps
            update, *new_moments = compute_adamw_update(self, betas, eps, *arrays, step, found_inf)
            updates.append(update)
            moments.append(new_moments)
        decay = rule.compute_decay(options.lr, options.weight_decay)
        deltas = self.update_params(
            tensors, regions, updates, options.lr, decay, options, found_inf
        )
        return [(*delta, *new_moments) for delta, new_moments in zip(deltas or (), moments)]

    # Buckets

    def map_bucket_groups(
        self,
        function: Callable[[BucketGroup], T],
        groups: Sequence[BucketGroup],
        *,
        may_solve: bool,
    ) -> list[T]:
        """Return `function` of each bucket group. An override may run them concurrently.

        Args:
            may_solve: Whether `function` may call an eigensolver.
        """
        return list(map(function, groups))

    def map_bucket(
        self, function: StackFunction, bucket: Bucket, arrays: Arrays, entries: Any
    ) -> tuple[Arrays, Any]:
        """Stack the bucket's matrices, call `function(stack, entries)`, and unstack the result.

        An override may call it on chunks of the stack and of `entries`, or on several devices.

        Args:
            arrays: One per view of the bucket. The results have their shapes.
        """
        stack, stats = function(self._gather(bucket.views, arrays), entries)
        return self._scatter(bucket.views, arrays, stack), stats

    def _gather(self, views: Sequence[MatrixView], arrays: Arrays) -> Array:
        """Return the views' arrays as one stack."""
        xp, shape = self.xp, views[0].shape
        if len(arrays) > 1 and self._has_uniform_matrices(views, arrays):
            return self._reshape(self._stack(arrays), (len(arrays), *shape))
        stacks = [xp.reshape(x, (view.count, *shape)) for view, x in zip(views, arrays)]
        return xp.concat(stacks) if len(stacks) > 1 else stacks[0]

    def _scatter(self, views: Sequence[MatrixView], arrays: Arrays, stack: Array) -> Arrays:
        """Invert `_gather`. It only splits axes, so it returns views where it can."""
        if self._has_uniform_matrices(views, arrays):
            return self.unstack(self._reshape(stack, (len(arrays), *arrays[0].shape)))
        results, start = [], 0
        for view, x in zip(views, arrays):
            m, n = view.shape
            # A tall matrix that was padded into a wide bucket is stored transposed.
            padded = stack if m <= stack.shape[1] and n <= stack.shape[2] else stack.mT
            results.append(self.xp.reshape(padded[start : start + view.count, :m, :n], x.shape))
            start += view.count
        return results

    def _has_uniform_matrices(self, views: Sequence[MatrixView], arrays: Arrays) -> bool:
        is_unpadded = views[0].count == 1 and views[0].shape == views[-1].shape
        return is_unpadded and len(set(map(attrgetter("shape"), arrays))) == 1

    def _reshape(self, x: Array, shape: tuple[int, ...]) -> Array:
        return x if x.shape == shape else self.xp.reshape(x, shape)

    def _stack(self, arrays: Arrays) -> Array:
        return self.xp.stack(arrays)

    # Stacks

    def normalize(self, x: Array, dtype: Any) -> Normalized:
        """Divide each matrix by its Frobenius norm, whatever its magnitude, and round to `dtype`.

        A zero matrix stays zero.
        """
        xp = self.xp
        abs_max = self._compute_matrix_abs_max(x)
        x = x / xp.where(abs_max == 0, 1.0, abs_max)[:, None, None]
        norm = self.compute_norm(x)
        factors = xp.reciprocal(xp.where(norm == 0, 1.0, norm))
        return Normalized(self._scale(x, factors, dtype), norm * abs_max)

    def _compute_matrix_abs_max(self, x: Array) -> Array:
        return self.xp.max(self.xp.abs(x), axis=(-2, -1))

    def compute_norm(self, x: Array) -> Array:
        """Return each Frobenius norm. It sums blocks, since a long float32 sum can be 1e-4 off."""
        xp, norm = self.xp, self.xp.linalg.vector_norm
        count, m, n = x.shape
        if max(m, n) <= MAX_SEQUENTIAL_SUM:
            return norm(norm(x, axis=-1), axis=-1)
        width, flat = math.isqrt(m * n), xp.reshape(x, (count, m * n))
        remainder = m * n % width
        norms = norm(xp.reshape(flat[:, remainder:], (count, -1, width)), axis=-1)
        return norm(xp.concat([flat[:, :remainder], norms], axis=-1), axis=-1)

    def scale_and_select(
        self, x: Array, scale: Array, condition: Array | bool, otherwise: Array
    ) -> Array:
        """Return, for each matrix, scale·x if its `condition` holds, and else `otherwise`.

        The result has the dtype of `otherwise`. The operand that is not selected may hold NaN.
        """
        x = self._scale(x, scale, otherwise.dtype)
        if isinstance(condition, bool):
            return x if condition else otherwise
        return self.xp.where(condition[:, None, None], x, otherwise)

    def _scale(self, x: Array, scale: Array, dtype: Any) -> Array:
        """Return scale·x, rounded once to `dtype`."""
        x = self.cast(x, self.get_dtype(get_working_dtype_name(x.dtype)))
        return self.cast(x * self.xp.reshape(self.cast(scale, x.dtype), (-1, 1, 1)), dtype)

    def matmul(self, a: Array, b: Array) -> Array:
        """Return a·b. Half precision is accumulated in float32."""
        return self.xp.matmul(a, b)

    def symmetric_matmul(self, a: Array, b: Array) -> Array:
        """Return a·bᵀ, which the caller knows to be symmetric."""
        return self.matmul(a, b.mT)

    def evaluate_matrix_polynomial(self, x: Array, a: Scalar, b: Scalar, c: Scalar) -> Array:
        """Return aI + bX + cX² for symmetric X. The terms cancel, so it is rounded only once."""
        dtype = self.get_dtype(get_working_dtype_name(x.dtype))
        upcast = self.cast(x, dtype)
        identity = self.xp.eye(x.shape[-1], dtype=dtype, device=self.device)
        result = a * identity + b * upcast + c * self.symmetric_matmul(upcast, upcast)
        return self.cast(result, x.dtype)

    def eigh(self, x: Array, *, compute_vectors: bool) -> tuple[Array, Array | None]:
        """Return the ascending eigenvalues of a symmetric stack, and the eigenvectors or None.

        `x` is float64, finite and of norm 1 at most. A failure gives NaN. May synchronize.
        """
        if not compute_vectors:
            return self.xp.linalg.eigvalsh(x), None
        values, vectors = self.xp.linalg.eigh(x)
        return values, vectors

    def svd(self, x: Array) -> tuple[Array, Array]:
        """Return the ascending singular values and the left singular vectors, like `eigh`."""
        left, values, _ = self.xp.linalg.svd(x, full_matrices=False)
        return self.xp.flip(values, axis=-1), self.xp.flip(left, axis=-1)

    # Small arrays, dtypes and devices

    def get_dtype(self, name: str) -> Any:
        """Return the library's dtype of this name."""
        if not hasattr(self.xp, name):
            raise ValueError(f"The dtype {name} is not in this array library; use 'float32'.")
        return getattr(self.xp, name)

    def cast(self, x: Array, dtype: Any, *, must_round: bool = False) -> Array:
        """Return `x` in `dtype`, without a copy if it has that already.

        Args:
            must_round: Whether a compiler is forbidden to elide the rounding of a downcast.
        """
        return x if x.dtype == dtype else self.xp.astype(x, dtype)

    def zero_nonfinite(self, x: Array) -> Array:
        """Return `x` with 0 for NaN and inf."""
        return self.xp.where(self.xp.isfinite(x), x, 0.0)

    def make_constant(self, values: Sequence[Any], dtype: Any) -> Array:
        """Return Python values as an array on the device."""
        return self.xp.asarray(values, dtype=dtype, device=self.device)

    def take(self, x: Array, indices: Array) -> Array:
        """Return the entries of `x` at these indices of its first axis."""
        return self.xp.take(x, indices, axis=0)

    def unstack(self, x: Array) -> Arrays:
        """Return the entries of `x` along its first axis."""
        return self.xp.unstack(x)

    def use_device(self) -> AbstractContextManager[Any]:
        """Return the context in which this device's work is launched."""
        return nullcontext()

    def to_device(self, x: Array) -> Array:
        """Return an array from another device of the same library on this one."""
        return x

    def copy_to_host_async(self, x: Array) -> Callable[[], list[Any]] | None:
        """Start copying a vector, and return a function that waits for its values.

        Returns None if the values cannot be read, as in a trace.
        """
        if not self.on_host:
            return None
        convert = {"bool": bool, "int32": int}.get(get_dtype_name(x.dtype), float)
        values = [convert(x[i]) for i in range(x.shape[0])]
        return lambda: values

    def call_in_float64(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function(backend, *arguments)` where there is float64: here, or on the host.

        It must return a tuple of arrays or None. None of them may be float64 unless an argument is.
        """
        return function(self, *arguments)

    # Control flow

    def is_statically_true(self, condition: Scalar) -> bool:
        """Return True if `condition` holds everywhere, and finding that out is cheap."""
        if isinstance(condition, bool):
            return condition
        return self.on_host and bool(self.xp.all(condition))

    def cond(self, predicate: Array, true_fn: Callable[[], T], false_fn: Callable[[], T]) -> T:
        """Return `true_fn()` if `predicate` holds everywhere, and else `false_fn()`.

        `false_fn` must be valid in both cases, since a backend that cannot branch always calls it.
        May synchronize.
        """
        return true_fn() if self.is_statically_true(predicate) else false_fn()

    def fori_loop(self, count: Scalar, body: Callable[[Any, T], T], value: T) -> T:
        """Apply `body(index, value)` `count` times."""
        for index in range(int(count)):
            value = body(index, value)
        return value

    # Differentiation through a step

    def stop_gradient(self, x: Array) -> Array:
        """Return `x` with no derivative."""
        return x

    def attach_derivative(
        self, value: Array, function: Callable[[Array], Array], x: Array
    ) -> Array:
        """Return `value`, which approximates `function(x)`, with that function's derivative."""
        return value

    def safe_sqrt(self, x: Array) -> Array:
        """Return the square root, with a derivative of 0 at 0."""
        return self.xp.sqrt(x)


def get_gpu_iteration_dtype(architecture: str) -> str:
    """Return float16, but bfloat16 on AMD's MI200, whose matmuls flush the subnormals of XXᵀ."""
    return "bfloat16" if architecture.startswith("gfx90a") else "float16"
