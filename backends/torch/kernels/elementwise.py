"""Triton kernels for the passes of a step over memory. Each program processes one chunk.

Every kernel starts with a `TensorTable`'s `addresses` and a `WorkList`'s `chunks`. `DTYPE` is that
of the parameters and gradients. A coefficient is a float32 vector with an entry per tensor.
"""

import triton
import triton.language as tl

from .memory import (
    COMPENSATION,
    EXP_AVG_SQ,
    GRAD,
    INFINITY,
    MOMENTUM,
    PARAM,
    STEP,
    get_pointer,
    load_float32,
    load_master_weight,
    read_chunk,
    store_master_weight,
)

BLOCK = tl.constexpr(2048)  # elements per iteration: 16 per thread, with 4 warps


@triton.jit
def abs_max_kernel(
    addresses: tl.tensor,
    chunks: tl.tensor,
    partials: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Write each chunk's largest gradient magnitude to `partials`. NaN counts as inf."""
    tensor, offset, length, _, _ = read_chunk(chunks, ALIGNED)
    grad = get_pointer(addresses, tensor, GRAD, DTYPE, ALIGNED) + offset
    abs_max = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, length, BLOCK):
        i = start + tl.arange(0, BLOCK)
        g = load_float32(grad + i, i < length)
        abs_max = tl.maximum(abs_max, tl.where(g == g, tl.abs(g), INFINITY))
    tl.store(partials + tl.program_id(0), tl.max(abs_max))


@triton.jit
def gradient_stats_kernel(
    addresses: tl.tensor,
    chunks: tl.tensor,
    partials: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Write each chunk's ⟨θ, g⟩ and ‖g‖² to `partials`, of shape (2, chunk_count)."""
    tensor, offset, length, _, _ = read_chunk(chunks, ALIGNED)
    param = get_pointer(addresses, tensor, PARAM, DTYPE, ALIGNED) + offset
    grad = get_pointer(addresses, tensor, GRAD, DTYPE, ALIGNED) + offset
    products, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, length, BLOCK):
        i = start + tl.arange(0, BLOCK)
        g = load_float32(grad + i, i < length)
        products += load_float32(param + i, i < length) * g
        squares += g * g
    tl.store(partials + tl.program_id(0), tl.sum(products))
    tl.store(partials + tl.num_programs(0) + tl.program_id(0), tl.sum(squares))


@triton.jit
def _get_loop_bound(length: tl.tensor, found_inf: tl.tensor) -> tl.tensor:
    """Return 0 if the flag is set, so that a skipped step writes nothing."""
    return tl.where(tl.load(found_inf) != 0, 0, length)


@triton.jit
def _lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """As in torch.lerp, the result is exact where both are equal, and where `weight` is 1."""
    difference = end - start
    return tl.where(weight < 0.5, start + weight * difference, end - (1 - weight) * difference)


@triton.jit
def _load_direction(
    momenta: tl.tensor, grads: tl.tensor, weight: tl.tensor, mask: tl.tensor, NESTEROV: tl.constexpr
) -> tl.tensor:
    """Return the direction, from a momentum that `momentum_kernel` has updated."""
    direction = load_float32(momenta, mask)
    if NESTEROV:
        direction = _lerp(direction, load_float32(grads, mask), weight)
    return direction


@triton.jit
def momentum_kernel(
    addresses: tl.tensor,
    chunks: tl.tensor,
    grad_weights: tl.tensor,
    found_inf: tl.tensor,
    partials: tl.tensor,
    NESTEROV: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Update the momentum unless `found_inf`, and write the direction's squared norm per chunk.

    `grad_weights` is 1 − β. `partials` is float64, which holds the square of any float32.
    """
    tensor, offset, length, _, _ = read_chunk(chunks, ALIGNED)
    grad = get_pointer(addresses, tensor, GRAD, DTYPE, ALIGNED) + offset
    momentum = get_pointer(addresses, tensor, MOMENTUM, tl.float32, ALIGNED) + offset
    weight = tl.load(grad_weights + tensor)
    squares = tl.zeros((BLOCK,), tl.float64)
    for start in range(0, _get_loop_bound(length, found_inf), BLOCK):
        i = start + tl.arange(0, BLOCK)
        g = load_float32(grad + i, i < length)
        direction = _lerp(load_float32(momentum + i, i < length), g, weight)
        tl.store(momentum + i, direction, i < length)
        if NESTEROV:
            direction = _lerp(direction, g, weight)
        squares += direction.to(tl.float64) * direction.to(tl.float64)
    tl.store(partials + tl.program_id(0), tl.sum(squares))


@triton.jit
def direction_kernel(
    addresses: tl.tensor,
    chunks: tl.tensor,
    grad_weights: tl.tensor,
    divisors: tl.tensor,
    stack: tl.tensor,
    NESTEROV: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Write the directions to `stack`, each over its float64 entry of `divisors` unless None."""
    tensor, offset, length, matrix, stack_offset = read_chunk(chunks, ALIGNED)
    grad = get_pointer(addresses, tensor, GRAD, DTYPE, ALIGNED) + offset
    momentum = get_pointer(addresses, tensor, MOMENTUM, tl.float32, ALIGNED) + offset
    weight = tl.load(grad_weights + tensor)
    factor = 1.0
    if divisors is not None:  # applied twice, since the reciprocal may be outside float32's range
        divisor = tl.load(divisors + matrix)
        factor = (1 / tl.sqrt(tl.where(divisor == 0, 1.0, divisor))).to(tl.float32)
    for start in range(0, length, BLOCK):
        i = start + tl.arange(0, BLOCK)
        x = _load_direction(momentum + i, grad + i, weight, i < length, NESTEROV) * factor * factor
        tl.store(stack + stack_offset + i, x.to(stack.dtype.element_ty), i < length)


@triton.jit
def param_kernel(
    addresses: tl.tensor,
    chunks: tl.tensor,
    grad_weights: tl.tensor,
    decay_factors: tl.tensor,
    lrs: tl.tensor,
    found_inf: tl.tensor,
    stack: tl.tensor,
    scales: tl.tensor,
    conditions: tl.tensor,
    NESTEROV: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Set W to decay_factor·W − lr·U unless `found_inf`.

    U is `Backend.scale_and_select(stack, scales, conditions, direction)`. `scales` and `conditions`
    have an entry per matrix. None means 1 and True.
    """
    tensor, offset, length, matrix, stack_offset = read_chunk(chunks, ALIGNED)
    param = get_pointer(addresses, tensor, PARAM, DTYPE, ALIGNED) + offset
    compensation = get_pointer(addresses, tensor, COMPENSATION, DTYPE, ALIGNED) + offset
    grad = get_pointer(addresses, tensor, GRAD, DTYPE, ALIGNED) + offset
    momentum = get_pointer(addresses, tensor, MOMENTUM, tl.float32, ALIGNED) + offset
    weight, lr = tl.load(grad_weights + tensor), tl.load(lrs + tensor)
    decay_factor = tl.load(decay_factors + tensor)
    scale = 1.0 if scales is None else tl.load(scales + matrix)
    is_selected = True if conditions is None else tl.load(conditions + matrix) != 0
    for start in range(0, _get_loop_bound(length, found_inf), BLOCK):
        i = start + tl.arange(0, BLOCK)
        mask = i < length
        if is_selected:  # a branch, since the other operand may be NaN
            update = scale * load_float32(stack + stack_offset + i, mask)
        else:
            update = _load_direction(momentum + i, grad + i, weight, mask, NESTEROV)
        master = load_master_weight(param + i, compensation + i, mask)
        store_master_weight(param + i, compensation + i, decay_factor * master - lr * update, mask)


@triton.jit
def _compute_bias_correction(weight: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Return 1 − βˢᵗᵉᵖ for β = 1 − `weight`. In float32 it would cancel."""
    log_beta = tl.log(1 - tl.cast(weight, tl.float64))
    return (1 - tl.exp(step.to(tl.float64) * log_beta)).to(tl.float32)


@triton.jit
def adamw_kernel(
    addresses: tl.tensor,
    chunks: tl.tensor,
    decay_factors: tl.tensor,
    lrs: tl.tensor,
    found_inf: tl.tensor,
    grad_weight: tl.tensor,
    square_weight: tl.tensor,
    eps: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Take an AdamW step unless `found_inf`. The step counts must include it.

    `grad_weight` and `square_weight` are 1 − β₁ and 1 − β₂.
    """
    tensor, offset, length, _, _ = read_chunk(chunks, ALIGNED)
    param = get_pointer(addresses, tensor, PARAM, DTYPE, ALIGNED) + offset
    compensation = get_pointer(addresses, tensor, COMPENSATION, DTYPE, ALIGNED) + offset
    grad = get_pointer(addresses, tensor, GRAD, DTYPE, ALIGNED) + offset
    exp_avg = get_pointer(addresses, tensor, MOMENTUM, tl.float32, ALIGNED) + offset
    exp_avg_sq = get_pointer(addresses, tensor, EXP_AVG_SQ, tl.float32, ALIGNED) + offset
    step = tl.load(get_pointer(addresses, tensor, STEP, tl.float32, False))
    step_size = tl.load(lrs + tensor) / _compute_bias_correction(grad_weight, step)
    root_correction = tl.sqrt(_compute_bias_correction(square_weight, step))
    decay_factor = tl.load(decay_factors + tensor)
    for start in range(0, _get_loop_bound(length, found_inf), BLOCK):
        i = start + tl.arange(0, BLOCK)
        mask = i < length
        g = load_float32(grad + i, mask)
        average = _lerp(load_float32(exp_avg + i, mask), g, grad_weight)
        average_square = _lerp(load_float32(exp_avg_sq + i, mask), g * g, square_weight)
        tl.store(exp_avg + i, average, mask)
        tl.store(exp_avg_sq + i, average_square, mask)
        update = average / (tl.sqrt_rn(average_square) / root_correction + eps)
        master = load_master_weight(param + i, compensation + i, mask)
        master = decay_factor * master - step_size * update
        store_master_weight(param + i, compensation + i, master, mask)
