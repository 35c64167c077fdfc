"""Tasks that train a pretrained model's last block on cached activations of the frozen blocks."""

import copy
from dataclasses import dataclass
from functools import cache

import torch
from torch import nn
from torch.nn.functional import cross_entropy, interpolate
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from examples.digits import load_shuffled_digits
from examples.small_gpt import load_python_documentation

from ..task import make_seeded_generator
from ..tasks import PACKAGES, load_docstring_summaries

STEP_COUNT, HELD_OUT_BATCH_COUNT = 48, 12
LORA_RANK, LORA_SCALE = 8, 2


@dataclass
class Task:
    block: nn.Module
    batches: list  # each is (block args, block kwargs, labels)
    norm: nn.Module  # the model's final norm layer, which stays frozen
    class_count: int = 0  # of a new classification head; 0 for a language model
    output_embeddings: torch.Tensor | None = None  # a language model's frozen output embeddings


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        shape = base.weight.shape
        in_features, out_features = shape if isinstance(base, Conv1D) else reversed(shape)
        self.base = base
        self.lora_A = nn.Linear(in_features, LORA_RANK, bias=False)
        self.lora_B = nn.Linear(LORA_RANK, out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x):
        return self.base(x) + LORA_SCALE * self.lora_B(self.lora_A(x))


class Top(nn.Module):
    """The model's trainable top layers: the last block or its LoRA factors, and any new head."""

    def __init__(self, task, use_lora):
        super().__init__()
        self.task = task
        self.block = copy.deepcopy(task.block).requires_grad_(not use_lora)
        for name, module in list(self.block.named_modules()) if use_lora else ():
            if isinstance(module, nn.Linear | Conv1D):
                self.block.set_submodule(name, LoRA(module))
        if task.class_count:
            self.head = nn.Linear(task.batches[0][0][0].shape[-1], task.class_count)

    def forward(self, block_args, block_kwargs, labels):
        x = self.task.norm(self.block(*block_args, **block_kwargs))
        if self.task.class_count:
            return cross_entropy(self.head(x.mean(1)), labels)
        return cross_entropy((x @ self.task.output_embeddings.T).flatten(0, 1), labels.flatten())


def capture_block_inputs(model, block, inputs, labels, batch_size):
    """Run `model`, and return (block args, block kwargs, labels) for each batch."""
    calls = []
    hook = block.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    model.eval().requires_grad_(False)
    batch_count = STEP_COUNT + HELD_OUT_BATCH_COUNT
    for start in range(0, batch_count * batch_size, batch_size):
        model(**{name: x[start : start + batch_size] for name, x in inputs.items()})
    hook.remove()
    return [
        (*call, batch_labels)
        for call, batch_labels in zip(calls, labels.split(batch_size)[:batch_count], strict=True)
    ]


def make_language_model_task(name, blocks_path, norm_path):
    """Predict Python's documentation. The softmax is over the tokens that occur, to save time."""
    token_ids = AutoTokenizer.from_pretrained(name)(
        load_python_documentation(), verbose=False
    ).input_ids
    windows = torch.tensor(token_ids).unfold(0, 49, 49)
    windows = windows[torch.randperm(len(windows), generator=make_seeded_generator())[:240]]
    unique_token_ids, labels = windows[:, 1:].unique(return_inverse=True)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    block = model.base_model.get_submodule(blocks_path)[-1]
    batches = capture_block_inputs(
        model.base_model, block, {"input_ids": windows[:, :-1]}, labels, 4
    )
    output_embeddings = model.get_output_embeddings().weight.detach()[unique_token_ids]
    return Task(
        block,
        batches,
        model.base_model.get_submodule(norm_path),
        output_embeddings=output_embeddings,
    )


def make_encoder_task(name, blocks_path):
    """Classify standard-library docstrings by package."""
    summaries = list(load_docstring_summaries().items())
    lines, labels = zip(
        *(summaries[i] for i in torch.randperm(len(summaries), generator=make_seeded_generator()))
    )
    tokens = AutoTokenizer.from_pretrained(name)(
        list(lines), max_length=12, padding="max_length", truncation=True, return_tensors="pt"
    )
    inputs = {key: tokens[key] for key in ("input_ids", "attention_mask")}
    model = AutoModel.from_pretrained(name)
    block = model.get_submodule(blocks_path)[-1]
    batches = capture_block_inputs(model, block, inputs, torch.tensor(labels), 16)
    return Task(block, batches, nn.Identity(), class_count=len(PACKAGES))


def make_vision_task(name):
    """Classify handwritten digits."""
    images, labels = load_shuffled_digits()
    pixels = interpolate(images.view(-1, 1, 8, 8), 42, mode="bilinear").expand(-1, 3, -1, -1)
    model = AutoModel.from_pretrained(name)
    block = model.encoder.layer[-1]
    batches = capture_block_inputs(model, block, {"pixel_values": 4 * pixels - 2}, labels, 16)
    return Task(block, batches, model.layernorm, class_count=10)


TUNING_TASKS = {
    "SmolLM2-135M": lambda: make_language_model_task(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "layers", "norm"
    ),
    "MiniLM-L6": lambda: make_encoder_task(
        "sentence-transformers/all-MiniLM-L6-v2", "encoder.layer"
    ),
    "DINOv2-small": lambda: make_vision_task("facebook/dinov2-small"),
}
HELD_OUT_TASKS = {
    "DistilBERT": lambda: make_encoder_task(
        "distilbert/distilbert-base-uncased", "transformer.layer"
    ),
    "DistilGPT2": lambda: make_language_model_task("distilbert/distilgpt2", "h", "ln_f"),
}


@cache
def load_task(name):
    return (TUNING_TASKS | HELD_OUT_TASKS)[name]()
