"""The report's metrics must match the actual parameters and updates."""

import numpy as np
import pytest

from ..matrices import make_gaussian_arrays, make_zero_arrays

SHAPES = {"wide": (12, 40), "tall": (32, 8), "bias": (5,)}


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"lr_scaling": "spectral"}, 0.25),  # Newton-Schulz leaves singular values of 0.7 to 1.2
        ({"lr_scaling": "match_rms_adamw", "method": "svd", "tau": 0}, 1e-4),
        ({"lr_scaling": "original", "tau": np.inf}, 1e-4),
    ],
    ids=str,
)
def test_update_ratio_and_weight_rms_match_actual_step(driver, options, tolerance):
    rng = np.random.default_rng(0)
    harness = driver(make_gaussian_arrays(rng, SHAPES, 3), lr=1e-3, adamw_lr_ratio=0.5, **options)
    assert harness.report().summary() == {
        f"mimuon/{k}": 0 for k in ("step", "skipped_steps", "plain_now")
    }
    harness.step(make_gaussian_arrays(rng, SHAPES, 100))
    before = harness.get_params()
    harness.step(make_gaussian_arrays(rng, SHAPES, 100))

    report, after = harness.report(), harness.get_params()
    assert (report.step, report.lr, report.adamw_lr) == pytest.approx((2, 1e-3, 5e-4))
    assert "Step 2. MiMuon's rate: 0.001. AdamW's rate: 0.0005." in str(report)
    for row in report.rows:
        if row.route == "mimuon":
            param_norm = np.linalg.norm(before[row.name])
            update_norm = np.linalg.norm(after[row.name] - before[row.name])
            assert row.update_ratio == pytest.approx(update_norm / param_norm, rel=tolerance + 2e-3)
            assert row.weight_rms == pytest.approx(
                param_norm / before[row.name].size ** 0.5, rel=2e-3
            )
    assert len(report.summary()) <= 12
    assert report.summary().items() <= report.scalars().items()


def test_stack_has_per_matrix_rms_and_no_update_ratio_for_zero_matrix(driver):
    stack = np.ones((3, 4, 6)) * np.array([0.0, 1.0, 2.0])[:, None, None]
    harness = driver({"w": stack}, lr=0.0, layout={"w": "stack out in"})
    harness.step({"w": np.ones_like(stack)})
    rows = harness.report().rows
    assert [row.weight_rms for row in rows] == pytest.approx([0, 1, 2])
    assert [row.update_ratio for row in rows] == [None, 0, 0]


@pytest.mark.parametrize("criterion", ["gap", "norm"])
def test_suggested_tau_gives_requested_fraction_on_same_gradients(driver, criterion):
    rng, shapes = np.random.default_rng(0), SHAPES | {"rank_one": (4, 6)}
    all_grads = [
        make_gaussian_arrays(rng, shapes) | {"rank_one": np.ones((4, 6))} for _ in range(5)
    ]
    pilot, reports = driver(make_zero_arrays(shapes), criterion=criterion, check_every=1), []
    for grads in all_grads:
        pilot.step(grads)
        reports.append(pilot.report())
    tau = pilot.report().suggest_tau(0.4, reports)

    harness = driver(make_zero_arrays(shapes), criterion=criterion, tau=tau)
    for grads in all_grads:
        harness.step(grads)
    assert harness.report().share == pytest.approx(0.6)


def test_scalars_give_current_branch_of_each_matrix(driver):
    shapes = {"a": (2, 2), "b": (2, 2), "bias": (2,)}
    harness = driver(make_zero_arrays(shapes), tau=0.5, momentum=0.0)

    def get_branches():
        prefix, scalars = "mimuon/plain_now/", harness.report().scalars()
        return {tag.removeprefix(prefix): x for tag, x in scalars.items() if tag.startswith(prefix)}

    assert get_branches() == {}
    large_gap, small_gap = np.diag([1.0, 2.0]), np.diag([1.0, 1.1])
    harness.step({"a": large_gap, "b": small_gap, "bias": np.ones(2)})
    assert get_branches() == {"a": 0, "b": 1}
    harness.step({"a": small_gap, "b": large_gap, "bias": np.ones(2)})
    assert get_branches() == {"a": 1, "b": 0}
