"""Mutation tests: the suite must fail for each fault that is injected into the core."""

import numpy as np
import pytest

from mimuon.backends.numpy import NumPyBackend
from mimuon_core import auto_tau, bucket_update, probe, rule
from mimuon_core.linalg import coefficients, spectrum

from ..drivers import NumPy
from . import test_auto_tau, test_rule

update_momentum = NumPyBackend.update_momentum


def decompose_in_float32(backend, x, compute_vectors):
    gram = x.mT @ x if x.shape[1] > x.shape[2] else x @ x.mT
    values = np.sqrt(np.abs(np.linalg.eigvalsh(gram))) / np.linalg.norm(x, axis=(1, 2))[:, None]
    return spectrum.decompose(backend, x, compute_vectors=compute_vectors)._replace(values=values)


#: By name, the arguments of `monkeypatch.setattr` that inject the fault.
MUTANTS = {
    "beta weights the gradient": (
        NumPyBackend,
        "update_momentum",
        lambda self, tensors, regions, beta, *args: update_momentum(
            self, tensors, regions, 1 - beta, *args
        ),
    ),
    "gap test in float32": (bucket_update, "decompose", decompose_in_float32),
    "gap test inverted": (rule, "check_gap", lambda gap, tau: gap < tau),
    "zeros count as singular values": (spectrum, "ZERO_CUTOFF", 0.0),
    "mistyped coefficient": (
        coefficients,
        "NAMED_SCHEDULES",
        {"jordan": ((3.4445, -4.7750, 2.0351),)},
    ),
    "no weight decay": (rule, "compute_decay", lambda lr, weight_decay: 0.0),
    "threshold grows too fast": (auto_tau, "THRESHOLD_GROWTH_RATE", 0.011),
    "threshold never decays": (auto_tau, "THRESHOLD_DECAY_RATE", 0.0),
    "warmup too long": (auto_tau, "WARMUP_STEPS", 66),
    "threshold unbounded": (auto_tau, "MAX_NORM_THRESHOLD", np.inf),
    "norm growth detected too early": (auto_tau, "MIN_GROWTH_COUNT", 5),
    "gap tests too rare": (auto_tau, "GAP_TEST_INTERVAL", 1000),
    "no retry": (auto_tau, "RETRY_PROBE_COUNTS", (1000, 2000)),
    "retry at any norm": (auto_tau, "MIN_RETRY_NORM_RATIO", 0.0),
    "probe ignores a small gradient": (auto_tau, "MIN_GRAD_NORM_RATIO", 1.0),
    "decay never suspended": (auto_tau, "MAX_CUMULATIVE_DECAY", 100.0),
    "negative increment too small": (probe, "NEGATIVE_INCREMENT", -2),
    "no tensor is an outlier": (probe, "MAX_FRACTION_GROWTH", np.inf),
}


def run_conformance_subset():
    test_rule.test_all_spectra_and_shapes_match_reference(NumPy, "auto")
    test_rule.test_branch_switches_where_tau_crosses_gap(NumPy, "five decades", (40, 40))
    test_auto_tau.test_options_match_reference_in_both_branches(NumPy, {"check_every": 1})
    test_auto_tau.test_large_momentum_is_orthogonalized_regardless_of_gap(NumPy)
    test_auto_tau.test_norm_growth_detected_after_six_positive_probes(NumPy)
    test_auto_tau.test_norm_growth_ends_after_three_negative_probes(NumPy)
    test_auto_tau.test_fallback_ends_after_one_negative_probe(NumPy)
    test_auto_tau.test_momentum_at_rounding_error_level_gets_no_retry(NumPy)
    test_auto_tau.test_weight_decay_is_suspended_at_max_cumulative_decay(NumPy)
    test_auto_tau.test_outlier_gradient_fraction_prevents_fallback(NumPy, False, False)
    test_auto_tau.test_fallback_continues_after_both_retries_until_threshold_decays(NumPy)


def test_suite_passes_without_mutation():
    run_conformance_subset()


@pytest.mark.parametrize("name", MUTANTS)
def test_suite_fails_on_mutant(name, monkeypatch):
    monkeypatch.setattr(*MUTANTS[name])
    with pytest.raises(AssertionError):
        run_conformance_subset()
