"""The study's tables. Runs with the same seed are paired: they share initialization and batches.

A `comparison` is the return value of an experiment, and a `label` names one optimizer in it.
"""

from math import exp, log
from statistics import geometric_mean, mean

from scipy import stats

from .experiments import find_best_checkpoint
from .markdown import print_table
from .runs import FALLBACK_FRACTION_KEY, MAX_LATE_LOSS_KEY


def select_checkpoints(comparison, label):
    """Return each seed's reported checkpoint: the best under early stopping, otherwise the last."""
    if label == "Muon, stopped early":
        return [find_best_checkpoint(result) for result in comparison["results"][label]]
    return [result["history"][-1] for result in comparison["results"][label]]


def get_test_metrics(comparison, label, metric="loss"):
    return [checkpoint["test"][metric] for checkpoint in select_checkpoints(comparison, label)]


def compute_confidence_interval(values):
    """Return the mean, and the half-width of its 95% t interval."""
    return mean(values), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def compute_geometric_mean_loss(comparisons, label):
    """Return the geometric mean of the test loss over all tasks and seeds."""
    return geometric_mean(
        loss for comparison in comparisons.values() for loss in get_test_metrics(comparison, label)
    )


def format_loss_ratio(comparison, label, baseline_label):
    pairs = zip(get_test_metrics(comparison, label), get_test_metrics(comparison, baseline_label))
    center, half_width = compute_confidence_interval(
        [log(loss / baseline_loss) for loss, baseline_loss in pairs]
    )
    if not half_width:
        return f"{exp(center):.2f}"
    return f"{exp(center):.2f} ({exp(center - half_width):.2f}–{exp(center + half_width):.2f})"


def format_accuracy(comparison, label, baseline_label):
    accuracies = get_test_metrics(comparison, label, "accuracy")
    baseline_accuracies = get_test_metrics(comparison, baseline_label, "accuracy")
    if accuracies[0] is None:
        return ""
    center, half_width = compute_confidence_interval(
        [100 * (a - b) for a, b in zip(accuracies, baseline_accuracies)]
    )
    return f"{mean(accuracies):.1%}" + (
        f" ({center:+.1f} ± {half_width:.1f})" if half_width else ""
    )


def format_fallback_fraction(comparison, label):
    checkpoints = select_checkpoints(comparison, label)
    if FALLBACK_FRACTION_KEY not in checkpoints[0]:
        return ""
    return f"{mean(checkpoint[FALLBACK_FRACTION_KEY] for checkpoint in checkpoints):.0%}"


def format_max_train_loss(comparison, label):
    return f"{max(result['train']['loss'] for result in comparison['results'][label]):.1g}"


def format_metrics(comparison, label, baseline_label):
    """Return the cells for test loss, its ratio to the baseline's, accuracy and fallback steps."""
    return [
        f"{geometric_mean(get_test_metrics(comparison, label)):.3g}",
        format_loss_ratio(comparison, label, baseline_label),
        format_accuracy(comparison, label, baseline_label),
        format_fallback_fraction(comparison, label),
    ]


def print_main_tables(small_data, large_data, perturbed):
    columns = ["test loss", "ratio to Muon", "accuracy", "fallback steps"]
    for task_name, comparison in (small_data | large_data).items():
        rows = []
        for label, config in comparison["optimizers"].items():
            is_tuned = task_name in small_data and label.endswith(("tuned", "early"))
            tau = (config["options"] or {}).get("tau")
            rows.append(
                [
                    f"{label}, {tau:g}" if tau else label,
                    f"{config['lr']:g}, {config['weight_decay']:g}",
                    format_max_train_loss(comparison, label),
                    *format_metrics(comparison, label, "Muon, tuned" if is_tuned else "Muon"),
                ]
            )
        print_table([task_name, "lr, weight decay", "max train loss", *columns], rows)
    label_pairs = [("MiMuon", "Muon"), ("MiMuon, tuned", "Muon, tuned")] if small_data else ()
    for label, baseline_label in label_pairs:
        loss = compute_geometric_mean_loss(small_data, label)
        ratio = loss / compute_geometric_mean_loss(small_data, baseline_label)
        print(f"Small-data tasks, {label} / {baseline_label}: {ratio:.2f} as a geometric mean\n")
    rows = [
        [
            name,
            *format_metrics(comparison, "MiMuon", "Muon"),
            format_max_train_loss(comparison, "MiMuon"),
        ]
        for name, comparison in perturbed.items()
    ]
    print_table(["MiMuon under perturbation", *columns, "max train loss"], rows)


def print_decaying_gradient_table(comparisons):
    if not comparisons:
        return
    rows = [
        [
            task_name,
            f"{geometric_mean(get_test_metrics(comparison, 'Muon')):.2g}",
            format_loss_ratio(comparison, "MiMuon", "Muon"),
            format_fallback_fraction(comparison, "MiMuon"),
        ]
        for task_name, comparison in comparisons.items()
    ]
    print_table(["decaying-gradient task", "Muon's error", "MiMuon / Muon", "fallback steps"], rows)
    mimuon_loss = compute_geometric_mean_loss(comparisons, "MiMuon")
    ratio = mimuon_loss / compute_geometric_mean_loss(comparisons, "Muon")
    print(f"Decaying-gradient tasks, MiMuon / Muon: {ratio:.3f} as a geometric mean\n")


def print_converged_tables(comparisons):
    for task_name, comparison in comparisons.items():
        rows = [
            [
                label,
                ", ".join(f"{result[MAX_LATE_LOSS_KEY]:.1g}" for result in results),
                format_fallback_fraction(comparison, label),
            ]
            for label, results in comparison["results"].items()
        ]
        print_table(
            [task_name, "max train loss after the first third, per seed", "fallback steps"], rows
        )
