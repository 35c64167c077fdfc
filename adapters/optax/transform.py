"""The optax gradient transformations `mimuon` and `scale_by_mimuon`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import optax

from mimuon.backends.jax import JaxBackend
from mimuon_core import functional
from mimuon_core.mixed_precision import require_compensations
from mimuon_core.options import SCHEDULABLE_OPTIONS, Options
from mimuon_core.routing import route_model
from mimuon_core.routing.layouts import infer_outputs_last_layout
from mimuon_core.routing.overrides import Overrides, ParamOverride
from mimuon_core.routing.route import Route

from ..arguments import append_argument_docs
from ..jax.sharding import StackAxes, read_stack_axes, replicate_local_arrays
from ..jax.step import run_compiled_update
from ..serialization import read_saved_routes
from .eager_checks import EagerChecks
from .injected import DEFAULT_CHECK_EVERY, parse_injected_options
from .nnx_layers import describe_model, route_leaves
from .state import MiMuonState, encode_routes, find_routes, unwrap_state, wrap_state
from .step_counts import record_update
from .trees import describe_tree, find_missing_leaves

_DTYPE_MISMATCH_HINT = (
    "If release 0.1.0 saved the state, load it with mimuon.adapters.optax.restore_older. Otherwise "
    "call init on parameters with the dtypes used in training."
)


@append_argument_docs
def mimuon(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: optax.ScalarOrSchedule = Options.momentum,
    weight_decay: optax.ScalarOrSchedule = Options.weight_decay,
    weight_decay_mask: Any = None,
    tau: float | str = Options.tau,
    tau_ratio: float = Options.tau_ratio,
    fallback_rate: float = Options.fallback_rate,
    criterion: str = Options.criterion,
    check_every: int | None = DEFAULT_CHECK_EVERY,
    nesterov: bool = Options.nesterov,
    method: str = Options.method,
    ns_steps: int = Options.ns_steps,
    ns_coefficients: Any = Options.ns_coefficients,
    ns_dtype: Any = Options.ns_dtype,
    lr_scaling: str = Options.lr_scaling,
    normuon: bool = Options.normuon,
    cautious_weight_decay: bool = Options.cautious_weight_decay,
    momentum_dtype: Any = Options.momentum_dtype,
    adamw: Sequence[str] | None = None,
    layout: Mapping[str, str] | None = None,
    split: Mapping[str, Any] | None = None,
    adamw_lr_ratio: optax.ScalarOrSchedule | None = Options.adamw_lr_ratio,
    adamw_betas: tuple[float, float] = Options.adamw_betas,
    adamw_eps: float = Options.adamw_eps,
    adamw_weight_decay: optax.ScalarOrSchedule = Options.adamw_weight_decay,
    routes_from: Any = None,
    model: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return an optimizer that applies MiMuon to hidden matrices and AdamW to other parameters.

    The parameters may be any pytree. If any gradient is non-finite, the whole step is skipped.
    `momentum`, `weight_decay`, `adamw_lr_ratio` and `adamw_weight_decay` also accept schedules.

    Args:
        learning_rate: The learning rate of the hidden matrices, or a schedule. Start with 0.02.
        weight_decay_mask: A pytree of booleans, a prefix of one, or a function from the parameters
            to one. Where it is False, neither `weight_decay` nor `adamw_weight_decay` applies.
        routes_from: A saved state, or any pytree that contains one, whose routes are reused.
        model: The Flax NNX module that has the parameters. Its layers determine their routes.

    Example:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> from mimuon.adapters.optax import mimuon
        >>> params = {"kernel": jnp.zeros((4, 6)), "bias": jnp.zeros(6)}
        >>> grads = {"kernel": jnp.eye(4, 6), "bias": jnp.ones(6)}
        >>> optimizer = mimuon(learning_rate=0.02, weight_decay=0.1)
        >>> state = optimizer.init(params)
        >>> updates, state = optimizer.update(grads, state, params)
        >>> params = optax.apply_updates(params, updates)
        >>> print(f"{params['kernel'][0, 0]:.2f} {params['bias'][0]:.3f}")
        -0.02 -0.001
    """
    arguments = {**locals(), "lr": learning_rate}
    schedules = {name: arguments[name] for name in SCHEDULABLE_OPTIONS if callable(arguments[name])}
    try:
        options = parse_injected_options(arguments | dict.fromkeys(schedules, 0))
    except ValueError as error:
        is_lr_error = str(error).startswith("lr ")
        raise ValueError(f"learning_rate{str(error)[2:]}" if is_lr_error else str(error)) from None

    overrides = Overrides.checked(adamw, layout, split)
    return _make_transformation(
        options, schedules, overrides, ParamOverride(), weight_decay_mask, routes_from, model
    )


@append_argument_docs
def scale_by_mimuon(
    *,
    momentum: optax.ScalarOrSchedule = Options.momentum,
    tau: float | str = Options.tau,
    tau_ratio: float = Options.tau_ratio,
    fallback_rate: float = Options.fallback_rate,
    criterion: str = Options.criterion,
    check_every: int | None = DEFAULT_CHECK_EVERY,
    nesterov: bool = Options.nesterov,
    method: str = Options.method,
    ns_steps: int = Options.ns_steps,
    ns_coefficients: Any = Options.ns_coefficients,
    ns_dtype: Any = Options.ns_dtype,
    lr_scaling: str = Options.lr_scaling,
    normuon: bool = Options.normuon,
    momentum_dtype: Any = Options.momentum_dtype,
    layout: Mapping[str, str] | None = None,
    split: Mapping[str, Any] | None = None,
    routes_from: Any = None,
    model: Any = None,
) -> optax.GradientTransformationExtraArgs:
    """Return a transformation that computes MiMuon's update, for use in `optax.chain`.

    For the momentum M, the update is orthogonalize(M) times the `lr_scaling` factor, or M itself on
    a fallback step. It is not negated, and no learning rate or weight decay is applied.

    Every leaf must be a matrix, and gets MiMuon regardless of its name. Use `optax.partition` to
    assign other parameters to another transformation.

    Args:
        routes_from: A saved state, or any pytree that contains one, whose routes are reused.
        model: The Flax NNX module that has the parameters. Its layers determine their routes.

    Example:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> from mimuon.adapters.optax import scale_by_mimuon
        >>> params, grads = {"kernel": jnp.zeros((4, 6))}, {"kernel": 100 * jnp.eye(4, 6)}
        >>> optimizer = optax.chain(scale_by_mimuon(), optax.scale_by_learning_rate(0.02))
        >>> updates, state = optimizer.update(grads, optimizer.init(params), params)
        >>> print(f"{updates['kernel'][0, 0]:.2f}")
        -0.02
    """
    schedules = {"momentum": momentum} if callable(momentum) else {}
    options = parse_injected_options({**locals(), "lr": 0} | dict.fromkeys(schedules, 0))
    options = replace(options, lr=-1.0)  # the core returns −lr times the update
    overrides = Overrides.checked(None, layout, split)
    return _make_transformation(
        options, schedules, overrides, ParamOverride("mimuon"), None, routes_from, model
    )


def _make_transformation(
    options: Options,
    schedules: Mapping[str, Any],
    overrides: Overrides,
    param_override: ParamOverride,
    weight_decay_mask: Any,
    routes_from: Any,
    model: Any,
) -> optax.GradientTransformationExtraArgs:
    # The output of `scale_by_mimuon` is not a parameter delta, so it needs no compensation buffers.
    needs_compensation = param_override == ParamOverride()
    saved_routes_json = None if routes_from is None else find_routes(routes_from)
    model_params = None if model is None else describe_model(model)
    # A traced `update` cannot read shardings over automatic mesh axes. `init` usually can.
    stack_axes_at_init: dict[Route, StackAxes] = {}
    eager_checks = EagerChecks()

    def get_routes(tree: Any) -> tuple[Route, ...]:
        tensors = [replace(tensor, override=param_override) for tensor in describe_tree(tree)]
        if saved_routes_json is not None:
            return read_saved_routes(
                1, saved_routes_json, [Route(t.name, t.shape, "") for t in tensors]
            )
        if model_params is not None:
            return route_leaves(tensors, overrides, model_params)
        return route_model(tensors, overrides, infer_outputs_last_layout)

    def init(params: Any) -> MiMuonState:
        routes = get_routes(params)
        leaves, treedef = jax.tree.flatten(params)
        stack_axes_at_init.update(zip(routes, map(read_stack_axes, routes, leaves)))
        state = functional.init(JaxBackend(), routes, leaves, options)
        state = state if needs_compensation else state._replace(compensations=[None] * len(routes))
        return replicate_local_arrays(leaves, wrap_state(encode_routes(routes), state, treedef))

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, MiMuonState]:
        grads, treedef = jax.tree.flatten(updates)
        _require_all_gradients(updates, state)
        if params is not None and len(jax.tree.leaves(params)) != len(grads):
            # An unfiltered Equinox model has leaves where its gradients have None.
            params = jax.tree.map(
                _get_param_if_has_grad, updates, params, is_leaf=lambda x: x is None
            )
        tree = updates if params is None else params
        routes = get_routes(tree)
        core_state = unwrap_state(state, routes, check_values=eager_checks.needs_validation(state))
        param_leaves = None if params is None else jax.tree.leaves(params)
        if needs_compensation:
            require_compensations(
                routes, param_leaves or [], core_state.compensations, _DTYPE_MISMATCH_HINT
            )
        decay_mask = (
            None if weight_decay_mask is None else _flatten_decay_mask(weight_decay_mask, tree)
        )
        step_options = replace(
            options, **{name: schedule(state.count) for name, schedule in schedules.items()}
        )
        stack_axes = tuple(map(stack_axes_at_init.get, routes))
        deltas, new_core_state = run_compiled_update(
            step_options, routes, decay_mask, grads, core_state, param_leaves, stack_axes, schedules
        )

        has_matrices = any(route.layout for route in routes)
        counted_state = record_update(state.count, new_core_state, has_matrices=has_matrices)
        new_state = wrap_state(state.routes, counted_state, jax.tree.structure(state.momentum))
        eager_checks.check_update(routes, grads, new_state, core_state.step, new_core_state.step)
        return jax.tree.unflatten(treedef, deltas), new_state

    return optax.GradientTransformationExtraArgs(init, update)


def _require_all_gradients(updates: Any, state: Any) -> None:
    if isinstance(state, MiMuonState) and (names := find_missing_leaves(updates, state.momentum)):
        raise ValueError(
            f"The gradient for parameter {names[0]!r} is None, but optax needs one for every leaf "
            "passed to init. To freeze the parameter, use optax.set_to_zero() in optax.partition."
        )


def _get_param_if_has_grad(grad: Any, param: Any) -> Any:
    return None if grad is None else param


def _flatten_decay_mask(weight_decay_mask: Any, params: Any) -> tuple[bool, ...]:
    """Return for each leaf of `params` whether weight decay applies to it."""
    # An Equinox model with boolean leaves is callable, but is a mask rather than a mask function.
    if all(map(callable, jax.tree.leaves(weight_decay_mask))):
        weight_decay_mask = weight_decay_mask(params)
    expanded_mask = jax.tree.map(
        lambda is_decayed, subtree: [is_decayed] * len(jax.tree.leaves(subtree)),
        weight_decay_mask,
        params,
    )
    return tuple(map(bool, jax.tree.leaves(expanded_mask)))
