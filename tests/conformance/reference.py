"""A reference implementation of the optimizer, in float64 by SVD. It imports no library code.

A matrix's `state` is a dict of scalars under the keys of the saved format:

    step         the number of steps taken
    norm         the Frobenius norm of the momentum
    gap, passed  the gap at the last gap test, and whether it reached `tau`
    due          whether a gap test is pending
    credit       the norm threshold
    votes        the saturating counter of probe results, which detects norm growth
    still_looks  the number of probe steps that found the matrix in fallback
    had_trial    whether orthogonalization has been retried
    shrinkage    the cumulative log weight decay during fallback steps
    usual_share  the tensor's running fraction of the gradient norm
"""

import numpy as np

DEFAULT_OPTIONS = {
    "momentum": 0.95,
    "weight_decay": 0.0,
    "tau": "auto",
    "tau_ratio": 0.005,
    "fallback_rate": 1,
    "criterion": "gap",
    "check_every": None,
    "nesterov": False,
    "method": "newton_schulz",
    "ns_steps": 5,
    "ns_coefficients": "jordan",
    "lr_scaling": "none",
    "normuon": False,
    "cautious_weight_decay": False,
    "momentum_dtype": None,
}
POLAR_EXPRESS_COEFFICIENTS = [
    (8.287212, -23.595887, 17.300387),
    (4.107059, -2.947850, 0.544843),
    (3.948691, -2.908902, 0.551819),
    (3.318420, -2.488488, 0.510049),
    (2.300652, -1.668904, 0.418807),
]


def compute_gap(matrix):
    """Return the smallest difference between consecutive nonzero singular values, or inf."""
    values = np.linalg.svd(np.asarray(matrix, np.float64), compute_uv=False)
    values = values[values > 1e-6 * np.linalg.norm(values)]
    return np.min(-np.diff(values), initial=np.inf)


def orthogonalize(matrix, method="newton_schulz", ns_steps=5, ns_coefficients="jordan", **_):
    """Apply `method` to the normalized singular values of `matrix`."""
    u, s, vt = np.linalg.svd(np.asarray(matrix, np.float64), full_matrices=False)
    s = s / (np.linalg.norm(s) or 1)
    if method == "svd":
        return (u * (s > 1e-6)) @ vt
    if ns_coefficients == "polar_express":
        schedule = [np.divide(t, [1.01, 1.01**3, 1.01**5]) for t in POLAR_EXPRESS_COEFFICIENTS]
        schedule += [(1.875, -1.25, 0.375)] * ns_steps
    else:
        coefficients = (3.4445, -4.7750, 2.0315) if ns_coefficients == "jordan" else ns_coefficients
        schedule = np.broadcast_to(coefficients, (ns_steps, 3))
    for a, b, c in schedule[:ns_steps]:
        s = a * s + b * s**3 + c * s**5
    return (u * s) @ vt


def select_branch(state, grad, momentum, options):
    """Return one matrix's branch, its new state, and the distance of its gap from tau.

    The branch is "orthogonalized", "fallback" (a momentum SGD step) or "no update".
    The distance is inf if no gap test decides the branch.
    """
    norm, step = np.linalg.norm(momentum), int(state["step"])
    gap = compute_gap(momentum) if options["criterion"] == "gap" else norm
    if options["tau"] in (0, np.inf):
        return "orthogonalized" if options["tau"] == 0 else "fallback", {"norm": norm}, np.inf
    if options["tau"] != "auto":
        is_tested = step % (options["check_every"] or 1) == 0
        has_passed = gap >= options["tau"] if is_tested else state["passed"]
        new_state = {"passed": has_passed, "norm": norm} | ({"gap": gap} if is_tested else {})
        margin = abs(gap - options["tau"]) if is_tested else np.inf
        return "orthogonalized" if has_passed else "fallback", new_state, margin

    new_state, margin = dict(state, norm=norm, due=False, step=step + 1), np.inf
    is_scheduled = options["check_every"] and step % options["check_every"] == 0
    is_tested = (state["due"] or is_scheduled) and grad.any()
    new_state["due"] = bool(state["due"] or is_scheduled) and not is_tested
    if is_tested:
        new_state |= {"gap": gap, "passed": gap >= state["tau"]}
        margin = abs(gap - state["tau"]) if state["tau"] else np.inf
    fallback_rate = options["fallback_rate"]
    is_allowed = int((step + 1) * fallback_rate) > int(step * fallback_rate)
    is_fallback = is_allowed and not new_state["passed"] and norm < get_norm_threshold(state)
    if is_tested and state["tau"] == 0 and 0 < norm < get_norm_threshold(new_state):
        new_state["tau"] = gap * get_norm_threshold(new_state) / norm
        new_state["passed"] = gap >= new_state["tau"]
    branch = "no update" if not grad.any() else "fallback" if is_fallback else "orthogonalized"
    return branch, new_state, margin


def get_norm_threshold(state):
    """Return the norm under which a matrix may take fallback steps: 0 without norm growth."""
    return min(1, state["credit"]) if state["votes"] >= 6 and state["step"] > 64 else 0


def compute_probe_result(params, grads, states):
    """Return the increment of the norm growth counter, and each tensor's new running fraction."""
    matrix_states = {name: state for name, state in states.items() if "votes" in state}
    step = max(state["step"] for state in matrix_states.values())
    grad_norms = {name: np.linalg.norm(grad) for name, grad in grads.items()}
    total_norm = np.linalg.norm(list(grad_norms.values()))
    running_fractions, has_outlier = {}, False
    for name, state in states.items():
        fraction, running_fraction = grad_norms[name] / (total_norm or 1), state["usual_share"]
        if fraction and (running_fraction == 0 or (step <= 64 and fraction > running_fraction)):
            running_fraction = fraction
        elif fraction:
            running_fraction = np.clip(fraction, *running_fraction * np.exp([-0.015, 0.05]))
        has_outlier |= fraction > 5 * max(running_fraction, 1e-4)
        running_fractions[name] = running_fraction
    param_grad_dot = sum(
        np.sum(params[name] * grad)
        for name, grad in grads.items()
        if np.isfinite(params[name]).all()
    )
    squared_grad_norm = sum(grad_norms[name] ** 2 for name in matrix_states)
    min_grad_norms = [
        get_norm_threshold(state) / (10 if state["still_looks"] < 30 else 1)
        for state in matrix_states.values()
    ]
    if param_grad_dot == 0 or squared_grad_norm < np.sum(np.square(min_grad_norms)):
        return 0, running_fractions
    return 1 if param_grad_dot < 0 and not has_outlier else -3, running_fractions


def apply_probe_result(states, grads, increment, options):
    """Return each matrix's state after a probe step, from `states` that record the step itself."""
    is_below_threshold = {name: s["norm"] < get_norm_threshold(s) for name, s in states.items()}
    is_in_fallback = {
        name: is_below_threshold[name] and not s["passed"] for name, s in states.items()
    }
    new_states = {}
    for name, state in states.items():
        new_state, is_grad_nonzero = dict(state), grads[name].any()
        target, threshold = options["tau_ratio"] * state["norm"], state["credit"]
        if is_grad_nonzero and target > 0:
            decay_rate = 0.0015 if state["had_trial"] and state["still_looks"] >= 30 else 0.015
            lower_bound = threshold * np.exp(-decay_rate) if get_norm_threshold(state) else 0
            new_state["credit"] = (
                np.clip(target, lower_bound, threshold * np.exp(0.05)) if threshold > 0 else target
            )
        new_state["still_looks"] += is_in_fallback[name]
        if (
            is_in_fallback[name]
            and new_state["still_looks"] in (6, 30)
            and state["norm"] > new_state["credit"] / 30
        ):
            new_state["credit"] = state["norm"] / 2
            new_state["had_trial"] = True
        needs_gap_test = state["tau"] == 0 or (state["step"] - 1) % 35 == 0
        new_state["due"] = state["due"] or (
            is_below_threshold[name] and is_grad_nonzero and needs_gap_test
        )
        new_state["votes"] = np.clip(state["votes"] + increment, 0, 12)
        if increment < 0 and any(is_in_fallback[other] and grads[other].any() for other in states):
            new_state["votes"] = 0
        interval_decay = 5 * options["lr"] * options["weight_decay"]
        net_decay = interval_decay * (2 * options["fallback_rate"] * is_in_fallback[name] - 1)
        new_state["shrinkage"] = np.clip(state["shrinkage"] + net_decay, 0, 0.25)
        if new_state["votes"] < 6:
            new_state |= {"tau": 0, "passed": True, "still_looks": 0, "had_trial": False}
        new_states[name] = new_state
    return new_states


def compute_delta(param, momentum, variance, branch, options):
    """Return what a step adds to `param`, and NorMuon's new `variance`."""
    output_dim, input_dim = param.shape
    scale = {
        "none": 1,
        "original": max(1, output_dim / input_dim) ** 0.5,
        "spectral": (output_dim / input_dim) ** 0.5,
        "match_rms_adamw": 0.2 * max(output_dim, input_dim) ** 0.5,
    }[options["lr_scaling"]]
    update = (
        orthogonalize(momentum, **options)
        if branch == "orthogonalized"
        else momentum * (branch == "fallback")
    )
    if options["normuon"] and branch == "orthogonalized":
        variance = 0.95 * variance + 0.05 * (update**2).mean(1)
        normalized = update / (np.sqrt(variance)[:, None] + 1e-8)
        update = normalized * np.linalg.norm(update) / (np.linalg.norm(normalized) or 1)
    update = update * (scale if branch == "orthogonalized" else 1)
    decay_mask = update * param >= 0 if options["cautious_weight_decay"] else 1
    return -options["lr"] * (options["weight_decay"] * param * decay_mask + update), variance


def run_adamw(param, grads, lr, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.0, is_cautious=False):
    """Return `param` after one AdamW step for each of `grads`."""
    exp_avg = exp_avg_sq = 0
    for step, grad in enumerate(np.asarray(grads, np.float64), start=1):
        exp_avg = betas[0] * exp_avg + (1 - betas[0]) * grad
        exp_avg_sq = betas[1] * exp_avg_sq + (1 - betas[1]) * grad * grad
        update = (
            exp_avg / (1 - betas[0] ** step) / (np.sqrt(exp_avg_sq / (1 - betas[1] ** step)) + eps)
        )
        param = param - lr * (
            weight_decay * param * (update * param >= 0 if is_cautious else 1) + update
        )
    return param
