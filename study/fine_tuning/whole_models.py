"""Fine-tune whole models. Rerun to resume: python -m study.fine_tuning.whole_models"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from mimuon_core.options import get_recommended_lr_multiplier

from ..markdown import print_table
from ..runner import CachingRunner
from ..runs import init_worker
from .whole_model_runs import train_model

#: By task and (AdamW learning rate, step count, epoch count), the multipliers that were compared
#: with AdamW to fit `get_recommended_lr_multiplier`.
TUNING_GRID = {
    "BERT-tiny, classifier": {
        (3e-4, 48, 10): (5, 16.67),
        (5e-5, 300, 3): (3,),
        (3e-4, 300, 3): (1.5, 4, 16.67),
        (5e-5, 300, 20): (2, 4, 25),
        (3e-4, 300, 20): (1.5, 4, 16.67),
        (1e-4, 900, 30): (2,),
    },
    "BERT-tiny, masked LM": {
        (5e-5, 48, 1): (25,),
        (3e-4, 48, 1): (4, 16.67),
        (5e-5, 48, 10): (8, 25),
        (5e-5, 300, 1): (10,),
        (3e-4, 300, 1): (2, 4, 16.67),
        (5e-5, 300, 3): (9,),
        (3e-4, 300, 3): (2,),
        (5e-5, 300, 20): (2, 4, 10),
        (3e-4, 300, 20): (1, 2),
    },
}
#: Likewise, the seeds of the runs that evaluate the recommended multiplier. Pythia is held out.
EVALUATION_GRID = {
    "Pythia-14M, LM": {(5e-5, 300, 1): (0,), (5e-5, 300, 10): (0,)},
    "Pythia-14M, classifier": {(5e-5, 300, 3): (0,), (3e-4, 300, 20): (0,)},
    "BERT-tiny, masked LM": {(1e-4, 880, 1): (0,)},
    "BERT-tiny, classifier": {(3e-4, 300, 3): (0, 1, 2), (3e-4, 450, 18): (0,)},
}
SETTING_KEYS = ("adamw_lr", "steps", "epochs")
COMMON_HEADER = ["task", "AdamW's lr", "steps", "epochs", "factor", "AdamW's loss"]


def compute_losses(runner, task_name, setting, multipliers, seed=0):
    """Return the held-out loss for each multiplier. A multiplier of 0 selects AdamW."""
    run_config = {"task": task_name, **dict(zip(SETTING_KEYS, setting))}
    run_configs = [run_config | {"lr_multiplier": float(x), "seed": seed} for x in multipliers]
    [results] = runner(f"{task_name}, {setting}", [run_configs])
    return [result["loss"] for result in results]


def get_rounded_multiplier(setting):
    return round(get_recommended_lr_multiplier(*setting), 1)


def format_labels(task_name, setting):
    return [task_name, *(f"{x:g}" for x in (*setting, get_rounded_multiplier(setting)))]


def make_tuning_row(runner, task_name, setting, multipliers):
    adamw_loss, *losses = compute_losses(runner, task_name, setting, (0, *multipliers))
    ratios = (f"×{x:.3g}: {loss / adamw_loss:.2f}" for x, loss in zip(multipliers, losses))
    return [*format_labels(task_name, setting), f"{adamw_loss:.3f}", ", ".join(ratios)]


def make_evaluation_row(runner, task_name, setting, seeds):
    multipliers = (0, get_rounded_multiplier(setting))
    pairs = [compute_losses(runner, task_name, setting, multipliers, seed) for seed in seeds]
    return [
        *format_labels(task_name, setting),
        ", ".join(f"{adamw_loss:.3f}" for adamw_loss, _ in pairs),
        ", ".join(f"{loss / adamw_loss:.2f}" for adamw_loss, loss in pairs),
    ]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=int, help="override every run's step count, for a quick test"
    )
    parser.add_argument("--out", type=Path, default=Path("out/fine-tuning"))
    args = parser.parse_args(argv)

    with ProcessPoolExecutor(1, get_context("spawn"), init_worker) as pool:
        runner = CachingRunner(pool, train_model, args.out / "runs", args.steps)
        for grid, make_row in (
            (EVALUATION_GRID, make_evaluation_row),
            (TUNING_GRID, make_tuning_row),
        ):
            rows = [
                make_row(runner, task_name, setting, values)
                for task_name, settings in grid.items()
                for setting, values in settings.items()
            ]
            print_table([*COMMON_HEADER, "MiMuon's ÷ AdamW's"], rows)
    runner.print_total_time()


if __name__ == "__main__":
    main()
