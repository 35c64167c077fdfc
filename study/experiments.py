"""The study's experiments. All hyperparameters are selected on validation data.

An experiment returns a comparison: a dict whose "results" maps each optimizer's label to one
`runs.train_model` result per seed. It may also have "optimizers", the config of each label, and
"sweeps", the tuning runs.
"""

from itertools import product
from math import inf, isnan
from statistics import mean

from .runs import load_task

DEFAULT_LR = 0.02
MUON_OPTIONS, MIMUON_OPTIONS = {"tau": 0}, {}
LR_GRID = (0.002, 0.006, 0.02, 0.06)
ADAMW_LR_GRID = (3e-4, 1e-3, 3e-3, 1e-2)
WEIGHT_DECAY_GRID = (0.0, 0.1, 1.0)
TUNING_SEEDS = {"MLP": (100, 101), "conv net": (100, 101)}  # slower tasks use seed 100 only

#: Overrides of the denoiser run config, by `--only` name. "loss_scaling" is (start, stop, factor).
PERTURBATIONS = {
    "a spike of 1,000 at step 63": {"loss_scaling": (63, 64, 1000)},
    "a spike of 1,000 at step 600": {"loss_scaling": (600, 601, 1000)},
    "ten first steps 1,000 times as loud": {"loss_scaling": (0, 10, 1000)},
    "the loss times 65536": {"loss_scaling": (0, 1000, 65536)},
    "the loss divided by 10 from step 400": {"loss_scaling": (400, 1000, 0.1)},
    "new classes after memorizing": {"task": "new classes"},
    "grokking with weight decay": {
        "task": "modular addition",
        "optimizer": {"lr": 0.06, "weight_decay": 0.1},
        # Routed as a head, this layer would get AdamW without weight decay, and neither optimizer
        # would grok within the run.
        "options": {"layout": {"2.weight": "out in"}},
    },
}


def get_final_validation_loss(result):
    return result["history"][-1]["validation"]["loss"]


def find_best_checkpoint(result):
    return min(result["history"], key=lambda checkpoint: checkpoint["validation"]["loss"])


def get_best_validation_loss(result):
    return find_best_checkpoint(result)["validation"]["loss"]


def make_optimizer_config(options, lr=DEFAULT_LR, weight_decay=0.0):
    """Return the keyword arguments of `runs.make_optimizer`."""
    return {"lr": lr, "weight_decay": weight_decay, "options": options}


def run_sweep(runner, task_name, options, lrs, weight_decays):
    """Run a grid search, and return a list of (optimizer config, results per seed)."""
    grid = [make_optimizer_config(options, lr, decay) for lr, decay in product(lrs, weight_decays)]
    seeds = TUNING_SEEDS.get(task_name, (100,))
    run_groups = [
        [{"task": task_name, "seed": seed, "optimizer": config} for seed in seeds]
        for config in grid
    ]
    return list(zip(grid, runner(f"{task_name}: tuning", run_groups)))


def select_best_config(sweep, get_loss=get_final_validation_loss):
    def compute_mean_loss(config_and_results):
        mean_loss = mean(map(get_loss, config_and_results[1]))
        return inf if isnan(mean_loss) else mean_loss

    return min(sweep, key=compute_mean_loss)[0]


def make_default_lr_configs(runner, task_name):
    """Return the optimizer configs that use `DEFAULT_LR`. A pilot run sets the fixed tau."""
    ((_, (pilot_result, *_)),) = run_sweep(
        runner, task_name, {"check_every": 10}, [DEFAULT_LR], [0.0]
    )
    # One tau for all matrices, from the gaps in an early report, as docs/tau.md recommends.
    tau = float(f"{pilot_result['history'][3]['gap'] / 1000:.1e}")
    return {
        "Muon": make_optimizer_config(MUON_OPTIONS),
        "MiMuon": make_optimizer_config(MIMUON_OPTIONS),
        "a test on every step": make_optimizer_config({"check_every": 1}),
        'criterion="norm"': make_optimizer_config({"criterion": "norm"}),
        "a fixed tau": make_optimizer_config({"tau": tau}),
    }


def evaluate_configs(runner, task_name, configs, seed_count):
    """Train with each optimizer config on seeds that tuning did not use."""
    run_groups = [
        [{"task": task_name, "seed": seed, "optimizer": config} for seed in range(seed_count)]
        for config in configs.values()
    ]
    return {"optimizers": configs, "results": dict(zip(configs, runner(task_name, run_groups)))}


def run_small_data_task(runner, task_name, seed_count):
    sweeps = {
        "Muon": run_sweep(runner, task_name, MUON_OPTIONS, LR_GRID, WEIGHT_DECAY_GRID),
        "MiMuon": run_sweep(runner, task_name, MIMUON_OPTIONS, LR_GRID, WEIGHT_DECAY_GRID),
        "AdamW": run_sweep(runner, task_name, None, ADAMW_LR_GRID, WEIGHT_DECAY_GRID),
    }
    configs = make_default_lr_configs(runner, task_name)
    configs |= {f"{label}, tuned": select_best_config(sweep) for label, sweep in sweeps.items()}
    configs["Muon, stopped early"] = select_best_config(sweeps["Muon"], get_best_validation_loss)
    return evaluate_configs(runner, task_name, configs, seed_count) | {"sweeps": sweeps}


def run_large_data_task(runner, task_name, seed_count):
    adamw_config = select_best_config(run_sweep(runner, task_name, None, ADAMW_LR_GRID, [0.0]))
    configs = make_default_lr_configs(runner, task_name) | {"AdamW, tuned": adamw_config}
    return evaluate_configs(runner, task_name, configs, seed_count)


def compare_with_muon(runner, task_name, seed_count):
    overrides = dict(load_task(task_name).optimizer_overrides)
    shared_options = overrides.pop("options", {})
    configs = {
        "Muon": make_optimizer_config(MUON_OPTIONS | shared_options, **overrides),
        "MiMuon": make_optimizer_config(MIMUON_OPTIONS | shared_options, **overrides),
    }
    return evaluate_configs(runner, task_name, configs, seed_count)


def run_perturbation(runner, name, seed_count):
    run_config = {"task": "denoiser", "optimizer": {}} | PERTURBATIONS[name]
    shared_options = run_config.pop("options", {})
    optimizer_configs = [
        make_optimizer_config(options | shared_options, **run_config["optimizer"])
        for options in (MUON_OPTIONS, MIMUON_OPTIONS)
    ]
    run_groups = [
        [run_config | {"seed": seed, "optimizer": config} for seed in range(seed_count)]
        for config in optimizer_configs
    ]
    return {"results": dict(zip(("Muon", "MiMuon"), runner(name, run_groups)))}
