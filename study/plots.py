"""Plots of test loss against step and against learning rate."""

from statistics import geometric_mean

from matplotlib.figure import Figure

LINE_STYLES = {
    "Muon": {"color": "C1", "linewidth": 3.5},
    "MiMuon": {"color": "C0"},
    "AdamW": {"color": "0.55"},
}


def plot_test_losses(small_data, large_data):
    """Return the study's figure. Each argument maps task names to comparisons."""
    figure = Figure(figsize=(12, 9), layout="constrained")
    small_data_row, lr_row, large_data_row = figure.subplots(3, 3)
    for axes, (task_name, comparison) in [
        *zip(small_data_row, small_data.items()),
        *zip(large_data_row, large_data.items()),
    ]:
        plot_loss_by_step(axes, comparison["results"])
        axes.set(title=task_name, xlabel="step", ylabel="test loss", yscale="log")
    for axes, (task_name, comparison) in zip(lr_row, small_data.items()):
        plot_loss_by_lr(axes, comparison["sweeps"])
        axes.set(
            title=task_name, xlabel="learning rate", ylabel="test loss", xscale="log", yscale="log"
        )
    for row in (small_data_row, lr_row, large_data_row):
        if row[0].lines:
            row[-1].legend(
                *row[0].get_legend_handles_labels(), loc="center left", bbox_to_anchor=(1, 0.5)
            )
    return figure


def plot_loss_by_step(axes, results):
    for label in ("Muon", "MiMuon", "AdamW, tuned"):
        histories = [result["history"] for result in results[label]]
        losses = [
            geometric_mean(checkpoint["test"]["loss"] for checkpoint in checkpoints)
            for checkpoints in zip(*histories)
        ]
        steps = [checkpoint["step"] for checkpoint in histories[0]]
        axes.plot(steps, losses, label=label, **LINE_STYLES[label.partition(",")[0]])


def plot_loss_by_lr(axes, sweeps):
    for name, sweep in sweeps.items():
        for weight_decay, dashes in [(0, "-"), (0.1, "--")]:
            losses = {
                config["lr"]: geometric_mean(r["history"][-1]["test"]["loss"] for r in results)
                for config, results in sweep
                if config["weight_decay"] == weight_decay
            }
            label = f"{name}, decay {weight_decay}" if weight_decay else name
            axes.plot(*zip(*losses.items()), dashes, marker=".", label=label, **LINE_STYLES[name])
