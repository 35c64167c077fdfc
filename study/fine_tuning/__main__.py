"""Sweep the learning rate for fine-tuning. Rerun to resume: python -m study.fine_tuning"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, median

from mimuon_core.options import get_recommended_lr_multiplier

from ..markdown import print_table
from ..runner import CachingRunner
from ..runs import init_worker
from . import runs, tasks

SEED_COUNT = 3
#: By fine-tuning method and AdamW learning rate, the multipliers of that learning rate to try for
#: the hidden matrices. A multiplier of 0 selects the AdamW baseline.
TUNING_GRID = {
    "layers": dict.fromkeys((2e-5, 1e-4, 5e-4), (0, 1, 10, 25)),
    "LoRA": {1e-4: (0, 1, 4, 10, 25), 5e-4: (0, 1, 4, 10), 2.5e-3: (0, 1, 4, 10)},
}
TYPICAL_ADAMW_LRS = {"layers": 5e-5, "LoRA": 2e-4}
ALL_MULTIPLIERS = (0, 1, 4, 10, 25)


def compare_multipliers(runner, model_name, method, adamw_lr, multipliers):
    """Train with each learning rate multiplier, and return one row of the table."""
    run_config = {"model": model_name, "method": method, "adamw_lr": adamw_lr}
    run_groups = [
        [run_config | {"lr_multiplier": multiplier, "seed": seed} for seed in range(SEED_COUNT)]
        for multiplier in multipliers
    ]
    results = dict(zip(multipliers, runner(f"{model_name}, {method}, {adamw_lr:g}", run_groups)))
    recommended = round(get_recommended_lr_multiplier(adamw_lr))

    def format_loss(multiplier):
        if multiplier not in results:
            return ""
        text = f"{fmean(result['loss'] for result in results[multiplier]):.3f}"
        return f"**{text}**" if multiplier == recommended else text

    win_count = sum(
        mimuon["loss"] < adamw["loss"] for mimuon, adamw in zip(results[recommended], results[0])
    )
    mimuon_seconds, adamw_seconds = (
        median(result["step_seconds"] for result in results[multiplier])
        for multiplier in (recommended, 0)
    )
    labels = [f"{model_name}, {method}", f"{adamw_lr:g}"]
    return [
        *labels,
        *map(format_loss, ALL_MULTIPLIERS),
        f"{win_count} of {SEED_COUNT}",
        f"{mimuon_seconds / adamw_seconds:.1f}",
    ]


def main(argv=None):
    model_names = [*tasks.TUNING_TASKS, *tasks.HELD_OUT_TASKS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=model_names, default=model_names, metavar="MODEL"
    )
    parser.add_argument(
        "--steps", type=int, help="override every run's step count, for a quick test"
    )
    parser.add_argument("--out", type=Path, default=Path("out/fine-tuning"))
    args = parser.parse_args(argv)

    rows = []
    # One worker, since each worker would recompute the activations of the frozen blocks.
    with ProcessPoolExecutor(1, get_context("spawn"), init_worker) as pool:
        runner = CachingRunner(pool, runs.train_model, args.out / "runs", args.steps)
        for model_name in args.only:
            for method, typical_lr in TYPICAL_ADAMW_LRS.items():
                held_out_grid = {typical_lr: (0, round(get_recommended_lr_multiplier(typical_lr)))}
                grid = TUNING_GRID[method] if model_name in tasks.TUNING_TASKS else held_out_grid
                rows += [
                    compare_multipliers(runner, model_name, method, adamw_lr, multipliers)
                    for adamw_lr, multipliers in grid.items()
                ]
    header = [
        "held-out loss",
        "AdamW's lr",
        "AdamW",
        *(f"MiMuon, ×{multiplier}" for multiplier in ALL_MULTIPLIERS[1:]),
    ]
    print_table([*header, "seeds won", "step time / AdamW's"], rows)
    runner.print_total_time()


if __name__ == "__main__":
    main()
