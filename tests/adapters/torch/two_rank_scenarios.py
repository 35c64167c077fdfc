"""Scenarios for two ranks: the recipes for pipelines and trainers. See rank_scenarios.py."""

import copy
import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from mimuon.adapters.huggingface import for_trainer
from mimuon.adapters.torch import MiMuon
from mimuon_core import bucket_update

from ...matrices import assert_close
from . import rank_scenarios
from .small_model import (
    Net,
    WithLoss,
    assert_bitwise_equal,
    make_batch,
    make_lightning_module,
    train,
)
from .test_from_optimizers import SHAPES, assert_next_steps_match, make_jordan_groups

STAGE_LAYERS = (("table", "up"), ("down", "head"))
FLAT_STATE_OPTIONS = StateDictOptions(flatten_optimizer_state_dict=True)


class Stage(Net):
    """A pipeline stage as in torchtitan: a copy of the model without the other stages' layers."""

    def __init__(self, layer_names=STAGE_LAYERS[0] + STAGE_LAYERS[1]):
        super().__init__()
        for name in {name for name, _ in self.named_children()} - set(layer_names):
            setattr(self, name, None)

    def forward(self, x):
        if self.table is not None:
            x = self.up(self.table(x)).tanh()
        return x if self.head is None else self.head(self.down(x))


def make_stage_and_optimizer():
    with torch.device("meta"):
        full_model = Stage()
    stage = Stage(STAGE_LAYERS[dist.get_rank()])
    return stage, MiMuon(stage, lr=0.02, model=full_model, pipeline_group=dist.group.WORLD)


def train_pipelined(stage, optimizer, steps, modify_grads=lambda: None):
    wrapped = PipelineStage(stage, dist.get_rank(), 2, torch.device("cpu"))
    schedule = ScheduleGPipe(wrapped, 2, nn.functional.cross_entropy)
    for step in steps:
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            schedule.step(make_batch(step))
        else:
            schedule.step(target=(make_batch(step) * 3 + 1) % 11)
        modify_grads()
        optimizer.step()


def get_checkpoint(model, optimizer):
    return dict(
        zip(("model", "optimizer"), get_state_dict(model, optimizer, options=FLAT_STATE_OPTIONS))
    )


def load_checkpoint(model, optimizer, directory):
    dcp.load(state := get_checkpoint(model, optimizer), checkpoint_id=directory)
    state_dicts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(model, optimizer, **state_dicts, options=FLAT_STATE_OPTIONS)


def assert_stage_matches_model(stage, model):
    for name, param in stage.named_parameters():
        assert_close(param.detach(), model.get_parameter(name).detach(), 1e-4)


def check_pipeline_matches_single_process_and_resumes_with_other_stage_count():
    train(
        expected_model := Stage(), expected_optimizer := MiMuon(expected_model, lr=0.02), range(3)
    )
    train_pipelined(*(pipeline := make_stage_and_optimizer()), range(3))
    assert_stage_matches_model(pipeline[0], expected_model)
    reasons = {row.parameter: row.reason for row in expected_optimizer.report().rows}
    assert all(reasons[row.parameter] == row.reason for row in pipeline[1].report().rows)

    dcp.save(
        get_checkpoint(*pipeline), checkpoint_id=rank_scenarios.OUTPUT_DIRECTORY / "two stages"
    )
    load_checkpoint(
        full_model := Stage(),
        optimizer := MiMuon(full_model, lr=0.5),
        rank_scenarios.OUTPUT_DIRECTORY / "two stages",
    )
    train(full_model, optimizer, range(3, 5))
    dcp.save(
        get_checkpoint(full_model, optimizer),
        checkpoint_id=rank_scenarios.OUTPUT_DIRECTORY / "one stage",
    )
    load_checkpoint(
        *(pipeline := make_stage_and_optimizer()), rank_scenarios.OUTPUT_DIRECTORY / "one stage"
    )
    train_pipelined(*pipeline, range(5, 7))
    train(expected_model, expected_optimizer, range(3, 7))
    assert_stage_matches_model(pipeline[0], expected_model)


def check_nan_gradient_on_one_stage_skips_step_on_all_stages():
    stage, optimizer = make_stage_and_optimizer()

    def inject_nan():
        if stage.head is not None:
            stage.head.bias.grad[0] = math.nan

    initial_stage = copy.deepcopy(stage)
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        train_pipelined(stage, optimizer, [0], inject_nan)
    assert_bitwise_equal(stage, initial_stage)
    assert optimizer.report().skipped_steps == 1


def check_first_step_counts_unless_all_stages_are_idle():
    """A stage is idle if its lr and gradients are 0, as when a checkpointer creates the state."""
    for lrs, grad_values, expected_count in [
        ((0, 0.02), (1, 1), 1),
        ((0, 0.02), (0, 1), 1),
        ((0, 0), (0, 1), 1),
        ((0, 0), (0, 0), 0),
    ]:
        stage, optimizer = make_stage_and_optimizer()
        optimizer.param_groups[0]["lr"] = lrs[dist.get_rank()]
        for param in stage.parameters():
            param.grad = torch.full_like(param, grad_values[dist.get_rank()])
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            optimizer.step()
        rank_scenarios.assert_equal_on_all_ranks(spy.call_count)
        assert {int(state["step"]) for state in optimizer.state.values()} == {expected_count}


def check_frozen_stage_saves_and_loads_without_extra_step():
    stage, optimizer = make_stage_and_optimizer()
    stage.requires_grad_(dist.get_rank() == 1)
    with mock.patch.object(optimizer, "step", wraps=optimizer.step) as spy:
        dcp.save(
            get_checkpoint(stage, optimizer),
            checkpoint_id=rank_scenarios.OUTPUT_DIRECTORY / "frozen stage",
        )
        load_checkpoint(stage, optimizer, rank_scenarios.OUTPUT_DIRECTORY / "frozen stage")
        get_checkpoint(stage, optimizer)
    assert spy.call_count == 1


def assert_work_is_divided(run_training, matrix_count):
    with mock.patch.object(
        bucket_update, "compute_stack_update", wraps=bucket_update.compute_stack_update
    ) as spy:
        model = run_training()
    computed_count = torch.tensor(sum(len(call.args[3]) for call in spy.call_args_list))
    assert 0 < computed_count < 2 * matrix_count
    dist.all_reduce(computed_count)
    assert computed_count == 2 * matrix_count  # in two steps
    rank_scenarios.assert_equal_on_all_ranks([x.tolist() for x in model.parameters()])


def mock_torchrun_environment():
    rank = str(dist.get_rank())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    variables |= {"GROUP_RANK": "0", "TORCHELASTIC_RUN_ID": "0", "MASTER_ADDR": "127.0.0.1"}
    return mock.patch.dict(os.environ, variables, MASTER_PORT="29500")


def check_huggingface_trainer_divides_work_between_ranks():
    import transformers

    def run_training():
        no_output_options = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        args = transformers.TrainingArguments(
            rank_scenarios.OUTPUT_DIRECTORY, max_steps=2, use_cpu=True, **no_output_options
        )
        data, cls_and_kwargs = [{"labels": x} for x in make_batch(0)], for_trainer(args)
        trainer = transformers.Trainer(
            WithLoss(), args, train_dataset=data, optimizer_cls_and_kwargs=cls_and_kwargs
        )
        trainer.train()
        return trainer.model

    with mock_torchrun_environment():
        assert_work_is_divided(run_training, matrix_count=2)


def check_accelerate_divides_work_between_ranks():
    from accelerate import Accelerator

    def run_training():
        accelerator = Accelerator(cpu=True)
        model = accelerator.prepare(Net())
        train(model, accelerator.prepare(MiMuon(model, lr=0.02)), range(2))
        return model

    with mock_torchrun_environment():
        assert_work_is_divided(run_training, matrix_count=2)


def check_lightning_divides_work_between_ranks():
    import lightning

    def run_training():
        no_output_options = {
            "logger": False,
            "enable_progress_bar": False,
            "enable_checkpointing": False,
        }
        trainer = lightning.Trainer(
            max_steps=2, accelerator="cpu", devices=2, strategy="ddp", **no_output_options
        )
        trainer.fit(module := make_lightning_module(), torch.utils.data.DataLoader(range(4)))
        return module

    with mock_torchrun_environment():
        assert_work_is_divided(run_training, matrix_count=2)


def check_from_optimizers_gathers_momenta_of_distributed_muon():
    import muon

    for make_optimizer in (
        lambda params: muon.MuonWithAuxAdam(make_jordan_groups(params)),
        lambda params: muon.Muon([params["tall"], params["wide"]]),
    ):
        shapes = SHAPES | {"wide": SHAPES["tall"]}  # its all-gather needs one shape
        assert_next_steps_match(lambda params, make=make_optimizer: [make(params)], shapes)


SCENARIOS = [
    check_from_optimizers_gathers_momenta_of_distributed_muon,
    check_pipeline_matches_single_process_and_resumes_with_other_stage_count,
    check_nan_gradient_on_one_stage_skips_step_on_all_stages,
    check_first_step_counts_unless_all_stages_are_idle,
    check_frozen_stage_saves_and_loads_without_extra_step,
    check_huggingface_trainer_divides_work_between_ranks,
    check_accelerate_divides_work_between_ranks,
    check_lightning_divides_work_between_ranks,
]

if __name__ == "__main__":
    rank_scenarios.main(SCENARIOS)
