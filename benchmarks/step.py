"""Times whole optimizer steps against the baselines: python -m benchmarks.step"""

import argparse
import gc
import json
import os
import platform
from pathlib import Path
from statistics import geometric_mean

from tqdm import tqdm

from mimuon_core.auto_tau import PROBE_INTERVAL
from study.markdown import print_table

from . import optimizers, workloads
from .measure import describe_processor, measure_peak_mebibytes, time_interleaved

FLOAT32_MUONS = ("optax.contrib.muon", "optimuon")
#: By default every fifth step is a probe step, so time a multiple of `PROBE_INTERVAL` steps.
PERIODS = dict.fromkeys(optimizers.DEFAULT_CONFIG_NAMES, PROBE_INTERVAL)
#: Pairs of a MiMuon configuration and its baselines. It is compared with the fastest baseline.
COMPARISONS = {
    "cpu": [
        ("torch", FLOAT32_MUONS),
        ("torch check_every=1", FLOAT32_MUONS),
        ("torch", ("torch.optim.Muon",)),
        ("torch bfloat16", ("torch.optim.Muon",)),
        ("torch bfloat16", ("optimuon bfloat16",)),
        ("optax", ("optax.contrib.muon",)),
        ("numpy", ("torch",)),
        ("torch", ("torch tau=0",)),
        ("optax", ("optax tau=0",)),
    ],
    "cuda": [
        ("torch", ("torch.optim.Muon", *optimizers.GPU_BASELINES)),
        ("torch kernels", ("torch.optim.Muon", *optimizers.GPU_BASELINES)),
        ("torch tau=1e-8", ("torch.optim.Muon",)),
        ("torch tau=1e-8 kernels", ("torch.optim.Muon",)),
        ("optax", ("optax.contrib.muon",)),
        ("cupy", ("torch",)),
        *((library, (f"{library} tau=0",)) for library in ("torch", "optax", "cupy")),
    ],
}


def get_default_cpu_names():
    """Return the optimizers to time on a CPU. Omit emulated bfloat16, which takes hours."""
    from mimuon.backends.torch.cpu import has_bfloat16

    excluded = () if has_bfloat16() else ("torch.optim.Muon", *optimizers.BFLOAT16_STEP_FACTORIES)
    return [name for name in optimizers.CPU_STEP_FACTORIES if name not in excluded]


def get_compared_names(library, device):
    """Return the names of the MiMuon configurations of `library`, and of their baselines."""
    pairs = [pair for pair in COMPARISONS[device] if pair[0].startswith(library)]
    return list(dict.fromkeys(name for config, baselines in pairs for name in (*baselines, config)))


def measure_on_cpu(case, step_factories, round_count, should_measure_memory):
    steps = {name: make_step(case, "cpu") for name, make_step in step_factories.items()}
    seconds = time_interleaved(steps, round_count, periods=PERIODS)
    peak_memory = {
        name: measure_peak_mebibytes(step) for name, step in steps.items() if should_measure_memory
    }
    return {"seconds": seconds, "mebibytes": peak_memory}


def measure_on_gpu(case, step_factories, round_count, should_measure_memory):
    """Measure one optimizer at a time, since all of them together would not fit in GPU memory."""
    import torch

    seconds, peak_memory = {}, {}
    for name, make_step in step_factories.items():
        step = make_step(case, "cuda")
        seconds |= time_interleaved({name: step}, round_count, periods=PERIODS)
        if should_measure_memory and name.startswith("torch"):
            peak_memory[name] = measure_peak_cuda_mebibytes(step)
        del step
        gc.collect()
        torch.cuda.empty_cache()
    return {"seconds": seconds, "mebibytes": peak_memory}


def measure_peak_cuda_mebibytes(step):
    import torch

    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**20


def compute_speedups(results, device):
    """Yield each comparison's label, and its speedup on each workload."""
    times = [result["seconds"] for result in results.values()]
    for config, baselines in COMPARISONS[device]:
        if all(name in times[0] for name in (config, *baselines)):
            baseline_label = baselines[0]
            if len(baselines) > 1:
                baseline_label = "fastest float32 Muon" if device == "cpu" else "fastest Muon"
            yield (
                f"{config} vs {baseline_label}",
                [min(map(t.get, baselines)) / t[config] for t in times],
            )


def print_results(results, device):
    for key, title, scale in [("seconds", "ms per step", 1000), ("mebibytes", "peak MiB", 1)]:
        columns = [result[key] for result in results.values()]
        if rows := [
            [
                name,
                *(
                    f"{scale * column[name]:.0f}"
                    if column[name] * scale > 20
                    else f"{scale * column[name]:.1f}"
                    for column in columns
                ),
            ]
            for name in columns[0]
        ]:
            print_table([title, *results], rows)
    print_table(
        ["times as fast", *results, "geometric mean"],
        [
            [label, *(f"{x:.2f}" for x in (*ratios, geometric_mean(ratios)))]
            for label, ratios in compute_speedups(results, device)
        ],
    )


def plot_results(results, title, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2 + 1.4 * len(results), 3.2), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (workload, result) in zip(panels, results.items()):
        times = {name: t for name, t in result["seconds"].items() if "tau=0" not in name}
        colors = ["0.6" if "muon" in name.lower() else "C0" for name in times]
        bars = axes.barh(list(times), [1000 * t for t in times.values()], color=colors)
        axes.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
        axes.set(title=workload, xlabel="ms per step")
        axes.margins(x=0.3, y=0.01)
    panels[0].invert_yaxis()
    figure.suptitle(f"MiMuon (blue) and baselines (grey) on {title}")
    figure.savefig(path, dpi=110)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=[*workloads.CPU_WORKLOADS | workloads.GPU_WORKLOADS | workloads.EXTRA_WORKLOADS],
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*optimizers.CPU_STEP_FACTORIES | optimizers.GPU_STEP_FACTORIES],
        metavar="OPTIMIZER",
    )
    parser.add_argument("--library", choices=["torch", "optax", "numpy", "cupy"])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="of the parameters")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-memory", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args(arguments)

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if args.device == "cpu":
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
        default_workloads, step_factories, machine = (
            workloads.CPU_WORKLOADS,
            optimizers.CPU_STEP_FACTORIES,
            describe_processor(),
        )
    else:
        import torch

        default_workloads, step_factories, machine = (
            workloads.GPU_WORKLOADS,
            optimizers.GPU_STEP_FACTORIES,
            torch.cuda.get_device_name(),
        )
    all_workloads = (
        workloads.CPU_WORKLOADS
        | workloads.GPU_WORKLOADS
        | workloads.EXTRA_WORKLOADS
        | default_workloads
    )
    names = get_default_cpu_names() if args.device == "cpu" else list(step_factories)
    if args.library:
        names = [name for name in get_compared_names(args.library, args.device) if name in names]
    step_factories = {name: step_factories[name] for name in args.only or names}
    measure_workload = measure_on_cpu if args.device == "cpu" else measure_on_gpu
    should_measure_memory = not args.no_memory and platform.system() == "Linux"

    overrides = {"dtype": args.dtype} if args.dtype else {}
    results = {
        name: measure_workload(
            workloads.make_case(name, all_workloads[name])._replace(**overrides),
            step_factories,
            args.rounds,
            should_measure_memory,
        )
        for name in tqdm(args.workloads or default_workloads, unit="workload", mininterval=0)
    }
    print(machine, end="\n\n")
    print_results(results, args.device)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / f"step-{args.device}.json").write_text(json.dumps(results, indent=1))
    plot_results(results, machine, args.out / f"step-{args.device}.png")
    print(f"The results and their plot are in {args.out}/.")


if __name__ == "__main__":
    main()
