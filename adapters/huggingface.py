"""MiMuon for Hugging Face's `Trainer`, and for the trainers built on it, such as TRL's."""

from __future__ import annotations

import re
import sys
from ast import literal_eval
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from mimuon_core.options import OPTION_NAMES, Options, get_recommended_lr_multiplier
from mimuon_core.routing.overrides import Overrides

from .torch import MiMuon
from .torch.options import MULTIPLIERS_KEY, get_multipliers
from .trainer_optimizer import TrainerMiMuon
from .trainer_resume import ResumePolicy, find_missing_keys
from .trainer_scheduler import unwrap_optimizer

__all__ = ["attach", "for_trainer", "optimizer_for"]

_DEFAULT_LR_SCALING = "match_rms_adamw"


def attach(trainer: Any, **options: Any) -> None:
    """Make a `Trainer`, or any subclass of it, fine-tune with MiMuon. Call it before `train`.

    Keep the `TrainingArguments` that you would use with AdamW. They apply unchanged to every
    parameter that is not a hidden matrix. The hidden matrices get the learning rate that
    docs/fine-tuning.md recommends for the run's step count and epoch count, and the same weight
    decay per step as under AdamW. The summary of `optimizer.report()` is added to the trainer's
    logs.

    Args:
        trainer: A trainer that has no optimizer yet. It is modified in place.
        **options: `MiMuon` options, which override those in `args.optim_args`. `lr` replaces the
            recommended learning rate. Options from either source override those of a checkpoint
            that `train` resumes from.

    Raises:
        TypeError: If `trainer` is not a Hugging Face trainer.
        ValueError: If `trainer` already has an optimizer, or an option is invalid.

    Example:
        >>> from torch import nn
        >>> from transformers import Trainer, TrainingArguments
        >>> from mimuon.adapters.huggingface import attach
        >>> model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 16), nn.Linear(16, 10))
        >>> args = TrainingArguments("output", learning_rate=1e-4, use_cpu=True, report_to="none")
        >>> trainer = Trainer(model, args)
        >>> attach(trainer)
        >>> group = trainer.create_optimizer().param_groups[0]  # `trainer.train()` creates it too
        >>> [round(group["lr"] * x, 6) for x in group["lr_multipliers"]]  # matrices, AdamW
        [0.0025, 0.0001]
    """
    if not hasattr(trainer, "create_optimizer"):
        raise TypeError(f"attach takes a Hugging Face trainer, not a {type(trainer).__name__}.")
    if trainer.optimizer is not None:
        raise ValueError(
            "This trainer already has an optimizer. Call attach before train, and leave "
            "`optimizers` out of the trainer's arguments."
        )
    _validate_options(_parse_optim_args(trainer.args.optim_args or "") | options)
    trainer.create_optimizer = partial(_create_optimizer, trainer, options)
    trainer.set_initial_training_values = partial(_record_run_length, trainer)
    trainer.log = partial(_log, trainer)
    trainer._load_optimizer_and_scheduler = partial(_load_optimizer_and_scheduler, trainer)


def _validate_options(options: dict[str, Any]) -> None:
    if (
        "lr" not in options
        and options.get("lr_scaling", _DEFAULT_LR_SCALING) != _DEFAULT_LR_SCALING
    ):
        raise ValueError(
            f"The recommended learning rate requires lr_scaling={_DEFAULT_LR_SCALING!r}. "
            "With another lr_scaling, pass lr."
        )
    non_option_names = ("adamw", "layout", "split", "process_group", "pipeline_group")
    Options.checked(
        {"lr": 0} | {name: x for name, x in options.items() if name not in non_option_names}
    )
    Overrides.checked(options.get("adamw"), options.get("layout"), options.get("split"))


def _record_run_length(trainer: Any, *call_args: Any, **call_kwargs: Any) -> Any:
    """Call the trainer's `set_initial_training_values`, and record the step and epoch counts."""
    values = type(trainer).set_initial_training_values(trainer, *call_args, **call_kwargs)
    _, steps_per_epoch, *_, step_count = values  # an unsized dataset counts as one epoch
    trainer._mimuon_run_length = step_count, step_count / steps_per_epoch
    return values


def _get_run_length(trainer: Any) -> tuple[int, float]:
    """Return the step count and the epoch count of the run that the optimizer is created for."""
    if "_mimuon_run_length" not in vars(trainer):  # `create_optimizer` was called before `train`
        if trainer.train_dataset is None:
            return trainer.args.max_steps, 1
        _record_run_length(trainer, trainer.args, trainer.get_train_dataloader())
    run_length: tuple[int, float] = vars(trainer).pop("_mimuon_run_length")
    return run_length


def _create_optimizer(
    trainer: Any, options: dict[str, Any], *call_args: Any, **call_kwargs: Any
) -> Any:
    """Create the MiMuon optimizer. `attach` installs this as `trainer.create_optimizer`.

    The trainer's default optimizer is created first, to get its parameters and learning rates.
    """
    if trainer.optimizer is not None:
        return trainer.optimizer
    args = trainer.args
    optim_args, args.optim_args = args.optim_args, None  # these options are for MiMuon
    try:
        type(trainer).create_optimizer(trainer, *call_args, **call_kwargs)
        default_optimizer: Any = trainer.optimizer
    finally:
        args.optim_args, trainer.optimizer = optim_args, None

    options = _parse_optim_args(optim_args or "") | options
    if options.get("adamw_lr_ratio") is None:  # the default, under which the trainer's lr applies
        options.pop("adamw_lr_ratio", None)
    model = next((x for x in (*call_args, *call_kwargs.values()) if x is not None), trainer.model)
    run_length = _get_run_length(trainer)
    groups = [
        group
        for adamw_group in default_optimizer.param_groups
        for group in _convert_group(adamw_group, model, args, options, run_length)
    ]
    # Schedulers divide min_lr and lr_end by the default lr, so that must be the trainer's.
    lr = default_optimizer.defaults.get("lr") or args.learning_rate or options.get("lr", 0.0)
    defaults: Any = {**_get_inherited_options(args), "nesterov": True, **options, "lr": lr}
    policy = ResumePolicy(frozenset(options), is_attached=True)
    trainer.optimizer = TrainerMiMuon(groups, policy, **defaults, model=model)
    return trainer.optimizer


def _convert_group(
    adamw_group: dict[str, Any],
    model: nn.Module,
    args: Any,
    options: dict[str, Any],
    run_length: tuple[int, float],
) -> Iterator[dict[str, Any]]:
    """Yield the MiMuon groups that replace one group of the trainer's default optimizer."""
    adamw_lr = float(adamw_group.get("lr") or 0)
    scheduled_lr, matrix_multiplier, adamw_multiplier = (
        adamw_lr,
        get_recommended_lr_multiplier(adamw_lr, *run_length),
        1.0,
    )
    if "lr" in options:
        if reference_lr := args.learning_rate or adamw_lr:
            matrix_multiplier = float(options["lr"]) / reference_lr
        else:  # a schedule cannot scale 0, so it gets the matrices' learning rate
            scheduled_lr, matrix_multiplier, adamw_multiplier = float(options["lr"]), 1.0, 0.0
    weight_decay = adamw_group.get("weight_decay", args.weight_decay)
    matrix_decay = weight_decay * adamw_multiplier / matrix_multiplier if matrix_multiplier else 0.0
    settings = {
        "weight_decay": matrix_decay,
        "adamw_weight_decay": weight_decay,
        "adamw_lr_ratio": 1.0,
    }
    if len(adamw_group.get("betas") or ()) == 2:
        settings |= {"adamw_betas": adamw_group["betas"], "adamw_eps": adamw_group["eps"]}
    settings |= {name: options[name] for name in settings.keys() & options.keys()}
    multipliers = (
        matrix_multiplier,
        matrix_multiplier if "adamw_lr_ratio" in options else adamw_multiplier,
    )

    model_params = set(model.parameters())
    if params_in_model := [x for x in adamw_group["params"] if x in model_params]:
        yield {
            "params": params_in_model,
            "lr": scheduled_lr,
            MULTIPLIERS_KEY: multipliers,
            **settings,
        }
    # A loss may have parameters too. Their module types are unknown, and AdamW suits any.
    if params_outside_model := [x for x in adamw_group["params"] if x not in model_params]:
        yield {"params": params_outside_model, "lr": adamw_lr, **settings, "algorithm": "adamw"}


def _log(trainer: Any, logs: dict[str, float], *call_args: Any, **call_kwargs: Any) -> None:
    optimizer = unwrap_optimizer(trainer.optimizer)
    if "loss" in logs and isinstance(optimizer, MiMuon):
        if logs.get("learning_rate"):  # the trainer read it from the first group
            logs["learning_rate"] *= get_multipliers(optimizer.param_groups[0])[0]
        logs.update(optimizer.report().summary())
    type(trainer).log(trainer, logs, *call_args, **call_kwargs)


def _load_optimizer_and_scheduler(trainer: Any, checkpoint: str | None) -> None:
    optimizer = unwrap_optimizer(trainer.optimizer)
    optimizer.omitted_keys = find_missing_keys(checkpoint)
    try:
        type(trainer)._load_optimizer_and_scheduler(trainer, checkpoint)
    finally:
        del optimizer.omitted_keys


def for_trainer(args: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Return the value for `Trainer(..., optimizer_cls_and_kwargs=for_trainer(args))`.

    The trainer then creates the optimizer once the model is final: after `peft_config` has added
    its adapters, and again in each trial of a hyperparameter search. See `optimizer_for` for
    `args` and `options`.

    Example:
        >>> from torch import nn
        >>> from transformers import Trainer, TrainingArguments
        >>> from mimuon.adapters.huggingface import for_trainer
        >>> model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 16), nn.Linear(16, 10))
        >>> args = TrainingArguments("output", learning_rate=1e-3, use_cpu=True, report_to="none")
        >>> trainer = Trainer(model, args, optimizer_cls_and_kwargs=for_trainer(args, tau=0))
        >>> optimizer = trainer.create_optimizer()  # `trainer.train()` creates it too
        >>> [row.name for row in optimizer.report().rows if row.route == "mimuon"]
        ['1.weight']
    """
    return partial(_make_optimizer_factory, args), options


def _make_optimizer_factory(args: Any) -> Any:
    def make_optimizer(model: nn.Module, **options: Any) -> MiMuon:
        optimizer = optimizer_for(model, args, **options)
        # The trainer passes only its model, so read the trainer from the caller's frame.
        trainer: Any = sys._getframe(1).f_locals.get("self")
        if hasattr(trainer, "_load_optimizer_and_scheduler"):
            trainer._load_optimizer_and_scheduler = partial(_load_optimizer_and_scheduler, trainer)
        if loss_params := _find_loss_params(trainer, model):
            weight_decay = optimizer.defaults["adamw_weight_decay"]
            adamw_lr = Options.from_mapping(optimizer.defaults).to_adamw_options().lr
            group = {"algorithm": "adamw", "lr": adamw_lr}
            group |= {"weight_decay": weight_decay, "adamw_weight_decay": weight_decay}
            optimizer.add_param_group({"params": loss_params, **group})
        return optimizer

    return make_optimizer


def _find_loss_params(trainer: Any, model: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """Return the trainable parameters of `trainer.loss` that are not in `model`, with their names.

    A sentence-transformers loss may contain a classifier, which must be trained too.
    """
    loss = getattr(trainer, "loss", None)
    losses = loss if isinstance(loss, dict) else {"loss": loss}  # one for each dataset
    seen = set(model.parameters())
    loss_params = []
    for prefix, module in losses.items():
        named_params = module.named_parameters(prefix) if isinstance(module, nn.Module) else ()
        for name, param in named_params:
            if param.requires_grad and param not in seen:
                seen.add(param)
                loss_params.append((name, param))
    return loss_params


def optimizer_for(model: nn.Module, args: Any, **options: Any) -> MiMuon:
    """Return a `MiMuon` with the learning rate, weight decay, betas and epsilon of `args`.

    `lr_scaling` defaults to "match_rms_adamw", which suits training from scratch; to fine-tune, use
    `attach`. Weight decay applies only to the hidden matrices.

    Args:
        model: The model to optimize.
        args: The `TrainingArguments`. `args.optim_args`, such as "nesterov=true,tau=0", holds
            `MiMuon` options, which override the values above.
        **options: `MiMuon` options, which override `args.optim_args`. Options from either source
            override those of a state that the optimizer loads.

    Example:
        >>> from torch import nn
        >>> from transformers import Trainer, TrainingArguments
        >>> from mimuon.adapters.huggingface import optimizer_for
        >>> model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 16), nn.Linear(16, 10))
        >>> args = TrainingArguments("output", learning_rate=1e-3, use_cpu=True, report_to="none")
        >>> optimizer = optimizer_for(model, args, nesterov=True)
        >>> trainer = Trainer(model, args, optimizers=(optimizer, None))
        >>> optimizer.defaults["lr"], optimizer.defaults["lr_scaling"]
        (0.001, 'match_rms_adamw')
    """
    options = _parse_optim_args(args.optim_args or "") | options
    policy = ResumePolicy(frozenset(options), is_attached=False)
    return TrainerMiMuon(model, policy, **_get_inherited_options(args) | options)


def _get_inherited_options(args: Any) -> dict[str, Any]:
    return {
        "lr": args.learning_rate,
        "weight_decay": args.weight_decay,
        "adamw_betas": (args.adam_beta1, args.adam_beta2),
        "adamw_eps": args.adam_epsilon,
        "lr_scaling": _DEFAULT_LR_SCALING,
        "process_group": _get_replica_group(args),
    }


def _get_replica_group(args: Any) -> Any:
    """Return the world process group under DDP, or None.

    The trainer wraps its model in DDP, but passes only the unwrapped model to the optimizer.
    """
    distributed_type = getattr(args.distributed_state, "distributed_type", "")
    return torch.distributed.group.WORLD if distributed_type.startswith("MULTI_") else None


def _parse_optim_args(optim_args: str) -> dict[str, Any]:
    """Parse comma-separated name=value pairs.

    A value may contain commas, so a comma is a separator only if a name and "=" follow it.
    """
    options = {}
    for pair in filter(str.strip, re.split(r",(?=\s*(?:\w+\s*=|$))", optim_args)):
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or name not in (*OPTION_NAMES, "adamw", "layout", "split"):
            raise ValueError(f"optim_args must be MiMuon's options as name=value, not {pair!r}.")
        try:
            options[name] = literal_eval(text)
        except (ValueError, SyntaxError):  # an unquoted string, which MiMuon parses itself
            options[name] = text
    return options
