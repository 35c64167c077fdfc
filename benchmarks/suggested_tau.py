"""Compares suggest_tau's requested and actual fractions: python -m benchmarks.suggested_tau"""

import copy
from statistics import mean, median

import torch

from study.markdown import print_table
from study.runs import compute_loss, init_worker, iterate_batches, load_task, make_optimizer

SEED_COUNTS = {"MLP": 4, "language model": 2}
FALLBACK_FRACTIONS = (0.1, 0.5, 0.9)
CHECK_EVERY = 10
#: A run is a pilot under tau="auto", and then `WINDOW_COUNT` windows under the suggested tau.
PILOT_STEP_COUNT, WINDOW_STEP_COUNT, WINDOW_COUNT = 100, 100, 3


def train_and_report(model, optimizer, batches):
    """Train on `batches`, and return a report for every `CHECK_EVERY` steps."""
    reports = []
    for step, (inputs, targets) in enumerate(batches, start=1):
        optimizer.zero_grad()
        compute_loss(model(inputs), targets).backward()
        optimizer.step()
        if step % CHECK_EVERY == 0:
            reports.append(optimizer.report())
    return reports


def compute_fallback_fraction(start_report, stop_report):
    """Return the fraction of fallback steps between two reports."""
    pairs = list(zip(start_report.rows, stop_report.rows))
    fallback_count = sum(b.plain_steps - a.plain_steps for a, b in pairs)
    orthogonalized_count = sum(b.orthogonalized_steps - a.orthogonalized_steps for a, b in pairs)
    return fallback_count / (fallback_count + orthogonalized_count)


def compute_median_gap(reports):
    return median(row.gap for report in reports for row in report.rows if row.gap is not None)


def measure_task(task_name, seed):
    """Return a list of (fallback fraction, gap ratio) results for each requested fraction.

    The first result is window 1 with a tau from the last report alone. The others are the windows
    with a tau from all reports. The gap ratio is a window's median gap over the pilot's.
    """
    task = load_task(task_name)
    torch.manual_seed(seed)
    model = task.make_model()
    optimizer = make_optimizer(model, 0.02, options={"check_every": CHECK_EVERY})
    batches = list(iterate_batches(task, PILOT_STEP_COUNT + WINDOW_COUNT * WINDOW_STEP_COUNT))
    pilot_reports = train_and_report(model, optimizer, batches[:PILOT_STEP_COUNT])
    pilot_gap = compute_median_gap(pilot_reports)
    checkpoint = copy.deepcopy((model.state_dict(), optimizer.state_dict()))

    def measure_windows(tau):
        model.load_state_dict(checkpoint[0])
        optimizer.load_state_dict(copy.deepcopy(checkpoint[1]))
        for group in optimizer.param_groups:
            group["tau"] = tau
        for start in range(PILOT_STEP_COUNT, len(batches), WINDOW_STEP_COUNT):
            start_report = optimizer.report()
            reports = train_and_report(model, optimizer, batches[start : start + WINDOW_STEP_COUNT])
            fraction = compute_fallback_fraction(start_report, reports[-1])
            yield fraction, compute_median_gap(reports) / pilot_gap

    suggest_tau = pilot_reports[-1].suggest_tau
    return {
        fraction: [
            next(measure_windows(suggest_tau(fraction))),
            *measure_windows(suggest_tau(fraction, pilot_reports)),
        ]
        for fraction in FALLBACK_FRACTIONS
    }


def format_window(results):
    """Format one window's (fallback fraction, gap ratio) pairs, of which each seed has one."""
    fractions, gap_ratios = zip(*results)
    return (
        f"{mean(fractions):.0%} ({min(fractions):.0%}–{max(fractions):.0%}); "
        f"gap ×{median(gap_ratios):.2g}"
    )


def main():
    header = ["task", "requested", "window 1, one report"]
    header += [f"window {index + 1}" for index in range(WINDOW_COUNT)]
    for task_name, seed_count in SEED_COUNTS.items():
        results = [measure_task(task_name, seed) for seed in range(seed_count)]
        rows = []
        for fraction in FALLBACK_FRACTIONS:
            windows = zip(*(result[fraction] for result in results))
            rows.append([task_name, f"{fraction:.0%}", *map(format_window, windows)])
        print_table(header, rows)


if __name__ == "__main__":
    init_worker()
    main()
