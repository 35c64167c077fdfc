"""One fine-tuning run of a whole model, with the defaults of Hugging Face's Trainer."""

import copy
import time

import torch

from .runs import make_optimizer
from .whole_model_tasks import HELD_OUT_COUNT, Classifier, load_task

BATCH_SIZE = 8


def train_model(run_config):
    """Fine-tune one model, and return its final held-out loss and its CPU time.

    The training set has the size at which "steps" steps are "epochs" epochs.
    """
    task = load_task(run_config["task"])
    start_time = time.process_time()
    step_count, epoch_count = run_config["steps"], run_config["epochs"]
    torch.manual_seed(run_config["seed"])
    model = copy.deepcopy(task.model).train()
    if isinstance(model, Classifier):
        torch.nn.init.normal_(model.classifier.weight, std=0.02)
        torch.nn.init.zeros_(model.classifier.bias)
    example_count = BATCH_SIZE * -(-step_count // epoch_count)
    available_count = len(task.examples[0]) - HELD_OUT_COUNT
    if example_count > available_count:
        raise ValueError(f"{run_config} needs {example_count} examples, of {available_count}.")
    train_indices = HELD_OUT_COUNT + torch.randperm(available_count)[:example_count]
    epochs = [train_indices[torch.randperm(example_count)] for _ in range(epoch_count)]
    optimizer = make_optimizer(model, run_config["adamw_lr"], run_config["lr_multiplier"])
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, step_count)

    for indices in torch.cat(epochs).split(BATCH_SIZE)[:step_count]:
        optimizer.zero_grad()
        model(*(x[indices] for x in task.examples)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()

    with torch.no_grad():
        loss, train_loss = (
            model.eval()(*(x[indices] for x in task.examples)).item()
            for indices in (slice(HELD_OUT_COUNT), train_indices[:80])
        )
    return {"loss": loss, "train_loss": train_loss, "seconds": time.process_time() - start_time}
