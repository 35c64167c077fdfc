"""Tasks that train every parameter of a small pretrained model, with its dropout."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from examples.small_gpt import load_python_documentation

from ..task import make_seeded_generator
from ..tasks import ENCODER_NAME, PACKAGES, load_docstring_summaries

SEQUENCE_LENGTH, HELD_OUT_COUNT = 16, 400
IGNORE_INDEX = -100
DECODER_NAME = "EleutherAI/pythia-14m"
DECODER_DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}  # its default is none


@dataclass
class WholeModelTask:
    model: nn.Module  # returns the loss of (token IDs, attention mask, labels); each run copies it
    examples: tuple  # those three tensors, shuffled; the first HELD_OUT_COUNT rows are held out


class Classifier(nn.Module):
    """A pretrained model with a new head on the mean of its outputs."""

    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.dropout = backbone, nn.Dropout(0.1)
        self.classifier = nn.Linear(backbone.config.hidden_size, len(PACKAGES))

    def forward(self, token_ids, mask, labels):
        x = self.backbone(token_ids, attention_mask=mask).last_hidden_state
        x = (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return cross_entropy(self.classifier(self.dropout(x)), labels)


class LanguageModel(nn.Module):
    """A pretrained model and its own head, which runs only at the labelled positions."""

    def __init__(self, backbone, head):
        super().__init__()
        self.backbone, self.lm_head = backbone, head

    def forward(self, token_ids, mask, labels):
        x = self.backbone(token_ids, attention_mask=mask).last_hidden_state
        is_labelled = labels != IGNORE_INDEX
        return cross_entropy(self.lm_head(x[is_labelled]), labels[is_labelled])


def restrict_vocabulary(model, token_ids):
    """Keep only the rows of `token_ids` in each per-token parameter of `model`, in place."""
    vocabulary_size = model.config.vocab_size
    for param in model.parameters():
        if len(param) == vocabulary_size:
            param.data = param.data[token_ids]
    model.get_input_embeddings().padding_idx = None


def shuffle_rows(*tensors):
    indices = torch.randperm(len(tensors[0]), generator=make_seeded_generator())
    return tuple(x[indices] for x in tensors)


def make_classification_task(name, **config):
    """Classify standard-library docstrings by package."""
    summaries = load_docstring_summaries()
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokens = tokenizer(
        list(summaries),
        max_length=SEQUENCE_LENGTH,
        padding="max_length",
        truncation=True,
        return_tensors="pt",
    )
    unique_token_ids, token_ids = tokens.input_ids.unique(return_inverse=True)
    backbone = AutoModel.from_pretrained(name, dtype=torch.float32, **config)
    backbone.pooler = None
    restrict_vocabulary(backbone, unique_token_ids)
    labels = torch.tensor(list(summaries.values()))
    examples = shuffle_rows(token_ids, tokens.attention_mask, labels)
    return WholeModelTask(Classifier(backbone), examples)


def tokenize_documentation(tokenizer, window_length):
    text = load_python_documentation()
    token_ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return torch.tensor(token_ids).unfold(0, window_length, window_length)


def make_masked_language_model_task(name):
    """Predict masked tokens of Python's documentation. Each example has a fixed mask."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    windows = tokenize_documentation(tokenizer, SEQUENCE_LENGTH - 2)
    is_masked = torch.rand(windows.shape, generator=make_seeded_generator()).argsort(1) < 2
    inputs = nn.functional.pad(windows.masked_fill(is_masked, tokenizer.mask_token_id), (1, 1))
    inputs[:, 0], inputs[:, -1] = tokenizer.cls_token_id, tokenizer.sep_token_id
    unique_token_ids, token_ids = torch.cat([inputs, windows], 1).unique(return_inverse=True)
    inputs, targets = token_ids.split(SEQUENCE_LENGTH, 1)
    labels = nn.functional.pad(
        targets.masked_fill(~is_masked, IGNORE_INDEX), (1, 1), value=IGNORE_INDEX
    )
    model = AutoModelForMaskedLM.from_pretrained(name)
    restrict_vocabulary(model, unique_token_ids)
    examples = shuffle_rows(inputs, torch.ones_like(inputs), labels)
    return WholeModelTask(LanguageModel(model.base_model, model.cls), examples)


def make_causal_language_model_task(name, **config):
    """Predict the next token of Python's documentation."""
    windows = tokenize_documentation(AutoTokenizer.from_pretrained(name), SEQUENCE_LENGTH + 1)
    unique_token_ids, windows = windows.unique(return_inverse=True)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **config)
    restrict_vocabulary(model, unique_token_ids)
    examples = shuffle_rows(windows[:, :-1], torch.ones_like(windows[:, 1:]), windows[:, 1:])
    return WholeModelTask(LanguageModel(model.base_model, model.get_output_embeddings()), examples)


TASKS = {
    "BERT-tiny, classifier": lambda: make_classification_task(ENCODER_NAME),
    "BERT-tiny, masked LM": lambda: make_masked_language_model_task(ENCODER_NAME),
    "Pythia-14M, classifier": lambda: make_classification_task(DECODER_NAME, **DECODER_DROPOUT),
    "Pythia-14M, LM": lambda: make_causal_language_model_task(DECODER_NAME, **DECODER_DROPOUT),
}


@cache
def load_task(name):
    return TASKS[name]()
