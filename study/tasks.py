"""The study's tasks: three with small datasets, three with large ones, and two perturbations."""

import ast
import copy
import sysconfig
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from examples.digits import MLP, load_shuffled_digits
from examples.small_gpt import SmallGPT, encode_text, load_python_documentation

from .task import Task, make_seeded_generator, split_dataset

ENCODER_NAME = "google/bert_uncased_L-2_H-128_A-2"
PACKAGES = ("asyncio", "email", "logging", "unittest", "importlib", "xml", "http", "urllib")


def make_digits_mlp_task():
    return Task(MLP, split_dataset(*load_shuffled_digits(), 300, 490))


class ConvNet(nn.Module):
    def __init__(self, width=12):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, width, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(width, 2 * width, 3, stride=2, padding=1), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(32 * width, 4 * width), nn.ReLU()),
        )
        self.head = nn.Linear(4 * width, 10)

    def forward(self, images):
        return self.head(self.features(images))


def make_digits_conv_task():
    return Task(ConvNet, split_dataset(*load_shuffled_digits(), 200, 530))


class TopOfEncoder(nn.Module):
    """An encoder's last layer and a new head. Takes the frozen layers' output, plus a mask."""

    def __init__(self, layer, width):
        super().__init__()
        self.layer, self.head = copy.deepcopy(layer), nn.Linear(width, len(PACKAGES))

    def forward(self, inputs):
        x, mask = inputs[..., :-1], inputs[..., -1:]
        x = self.layer(x, attention_mask=mask.bool().mT[:, None])
        return self.head((x * mask).sum(1) / mask.sum(1))


def load_docstring_summaries():
    """Return a dict from the first line of each docstring in `PACKAGES` to its package's index."""
    labels_by_line = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in (
                ast.walk(ast.parse(path.read_bytes())) if "test" not in path.parts[-3:-1] else ()
            ):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    labels_by_line.setdefault(
                        (ast.get_docstring(node) or "").partition("\n")[0], label
                    )
    return {line: label for line, label in labels_by_line.items() if len(line.split()) >= 4}


def make_fine_tune_task():
    """Fine-tune a pretrained BERT to classify docstrings by package."""
    from transformers import AutoModel, AutoTokenizer

    summaries = load_docstring_summaries()
    tokens = AutoTokenizer.from_pretrained(ENCODER_NAME)(
        list(summaries), max_length=16, padding="max_length", truncation=True, return_tensors="pt"
    )
    encoder = AutoModel.from_pretrained(ENCODER_NAME, attn_implementation="sdpa").eval()
    with torch.no_grad():
        hidden_states = encoder(**tokens, output_hidden_states=True).hidden_states[-2]
    inputs = torch.cat([hidden_states, tokens["attention_mask"][..., None]], -1)
    splits = split_dataset(inputs, torch.tensor(list(summaries.values())), 240, 300)
    make_model = partial(TopOfEncoder, encoder.encoder.layer[-1], encoder.config.hidden_size)
    return Task(make_model, splits, step_count=400, batch_size=16)


def make_language_model_task():
    """Predict the next byte of Python's documentation, in a single pass over it."""
    windows = encode_text(load_python_documentation()).long().unfold(0, 33, 33)
    splits = split_dataset(windows[:, :-1], windows[:, 1:], 6400, 300)
    return Task(partial(SmallGPT, 64, 2, 32), splits, step_count=800, batch_size=8)


def load_photograph_patches():
    """Return 8×8 patches of a photograph (danielbuechele, CC BY 2.0)."""
    from sklearn.datasets import load_sample_image

    image = torch.tensor(load_sample_image("china.jpg") / 255, dtype=torch.float32).mean(-1)
    return (image - 0.5).unfold(0, 8, 2).unfold(1, 8, 2).reshape(-1, 64)


def make_denoiser_task():
    clean = load_photograph_patches()
    noisy = clean + 0.2 * torch.randn(clean.shape, generator=make_seeded_generator())
    return Task(partial(MLP, 64, 96, 64), split_dataset(noisy, clean, 32000, 2000))


def compute_spring_position(x):
    """Return a damped spring's position from amplitude, frequency, damping and time in [−1, 1]."""
    amplitude, frequency, damping, time = (x.T + 1) / 2
    return ((1 + amplitude) * torch.exp(-damping * time) * torch.cos(6 * frequency * time))[:, None]


def make_regression_task():
    x = 2 * torch.rand(54000, 4, generator=make_seeded_generator()) - 1
    return Task(
        partial(MLP, 4, 64, 1),
        split_dataset(x, compute_spring_position(x), 48000, 2000),
        step_count=1500,
    )


def make_new_classes_task():
    """The MLP memorizes the digits 0 to 4, and then trains on all ten."""
    task = make_digits_mlp_task()
    images, labels = task.splits["train"]
    return replace(
        task, splits=task.splits | {"pretrain": (images[labels < 5], labels[labels < 5])}
    )


def make_modular_addition_task(modulus=23):
    """A grokking task: the model generalizes long after it memorizes, and needs weight decay."""
    pairs = torch.cartesian_prod(torch.arange(modulus), torch.arange(modulus))
    splits = split_dataset(
        nn.functional.one_hot(pairs).flatten(1).float(), pairs.sum(1) % modulus, 370, 53
    )

    def make_model():
        return nn.Sequential(nn.Linear(2 * modulus, 128), nn.ReLU(), nn.Linear(128, modulus))

    return Task(make_model, splits, step_count=1500, batch_size=128)


SMALL_DATA_TASKS = {
    "MLP": make_digits_mlp_task,
    "conv net": make_digits_conv_task,
    "fine-tune": make_fine_tune_task,
}
LARGE_DATA_TASKS = {
    "language model": make_language_model_task,
    "denoiser": make_denoiser_task,
    "regression": make_regression_task,
}
PERTURBATION_TASKS = {
    "new classes": make_new_classes_task,
    "modular addition": make_modular_addition_task,
}
