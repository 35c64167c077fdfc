"""Compare MiMuon with Muon and AdamW on small tasks. Rerun to resume: python -m study"""

import argparse
import json
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from . import decaying_gradient, experiments, plots, runs, tables, tasks
from .runner import CachingRunner


def main(argv=None):
    suites = [  # (experiment, task or perturbation names, seed count)
        (experiments.run_small_data_task, tasks.SMALL_DATA_TASKS, 5),
        (experiments.run_large_data_task, tasks.LARGE_DATA_TASKS, 3),
        (experiments.run_perturbation, experiments.PERTURBATIONS, 3),
        (experiments.compare_with_muon, decaying_gradient.DECAYING_GRADIENT_TASKS, 5),
        (experiments.compare_with_muon, decaying_gradient.CONVERGED_TASKS, 3),
    ]
    all_names = [name for _, names, _ in suites for name in names]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=all_names, default=all_names, metavar="TASK_OR_PERTURBATION"
    )
    parser.add_argument(
        "--steps", type=int, help="override every run's step count, for a quick test"
    )
    parser.add_argument("--workers", type=int, default=min(8, os.cpu_count()))
    parser.add_argument("--out", type=Path, default=Path("out/study"))
    args = parser.parse_args(argv)
    if args.steps is not None and args.steps < 40:
        parser.error("--steps must be 40 or more, so that the evaluation steps are distinct")

    with ProcessPoolExecutor(args.workers, get_context("spawn"), runs.init_worker) as pool:
        runner = CachingRunner(pool, runs.train_model, args.out / "runs", args.steps)
        small_data, large_data, perturbed, decaying, converged = (
            {name: experiment(runner, name, seed_count) for name in names if name in args.only}
            for experiment, names, seed_count in suites
        )
    (args.out / "results.json").write_text(
        json.dumps(small_data | large_data | perturbed | decaying | converged)
    )
    tables.print_main_tables(small_data, large_data, perturbed)
    tables.print_decaying_gradient_table(decaying)
    tables.print_converged_tables(converged)
    plots.plot_test_losses(small_data, large_data).savefig(args.out / "study.png", dpi=100)
    runner.print_total_time()


if __name__ == "__main__":
    main()
