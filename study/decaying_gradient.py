"""Tasks whose gradient norm decays without overfitting, while the model can still improve.

Each trains for one epoch, so its data cannot be memorized. The evaluation loss is that of the main
objective.
"""

import math
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from examples.digits import MLP
from examples.small_gpt import SmallGPT

from .task import Task, make_seeded_generator, split_dataset
from .tasks import compute_spring_position, load_photograph_patches

STEP_COUNT, BATCH_SIZE = 1000, 64


def make_single_epoch_task(make_model, inputs, targets, train_loss_fn, eval_loss_fn, **task_kwargs):
    splits = split_dataset(inputs, targets, len(inputs) - 3000, 1000)
    defaults = {"step_count": STEP_COUNT, "batch_size": BATCH_SIZE, "lr_schedule": "cosine"}
    task_kwargs = defaults | task_kwargs
    return Task(
        make_model, splits, train_loss_fn=train_loss_fn, eval_loss_fn=eval_loss_fn, **task_kwargs
    )


def sample_uniform_inputs(width):
    sample_count = STEP_COUNT * BATCH_SIZE + 3000
    return 2 * torch.rand(sample_count, width, generator=make_seeded_generator()) - 1


def anneal_geometrically(progress, initial, final, start, stop):
    """Interpolate from `initial` to `final` as `progress` goes from `start` to `stop`."""
    return initial * (final / initial) ** min(1, max(0, (progress - start) / (stop - start)))


def anneal_linearly(progress, initial, stop):
    """Decay from `initial` to 0, which is reached when `progress` equals `stop`."""
    return initial * max(0, 1 - progress / stop)


class TwoHeads(nn.Module):
    def __init__(self, in_features, first_out_features, second_out_features):
        super().__init__()
        self.blocks = MLP(in_features, 64).blocks
        self.first_head = nn.Linear(64, first_out_features)
        self.second_head = nn.Linear(64, second_out_features)

    def forward(self, x):
        hidden = self.blocks(x)
        return torch.cat([self.first_head(hidden), self.second_head(hidden)], 1)


def compute_regression_error(model, x, y):
    return F.mse_loss(model(x)[:, :1], y)


def make_poisson_task():
    """A physics-informed net for −u″ = π²·sin(πx) with u(±1) = 0."""

    def make_model():
        layers = [nn.Linear(1, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh()]
        return nn.Sequential(*layers, nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 1))

    def compute_train_loss(model, x, u, progress):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        boundary = model(torch.tensor([[-1.0], [1.0]])).square().mean()
        residual = F.mse_loss(-curvature, math.pi**2 * u)
        return residual + anneal_geometrically(progress, 1000, 1, 0, 0.3) * boundary

    x = sample_uniform_inputs(1)
    return make_single_epoch_task(
        make_model, x, torch.sin(math.pi * x), compute_train_loss, compute_regression_error
    )


def make_auxiliary_loss_task(**task_kwargs):
    def compute_train_loss(model, x, y, progress):
        outputs = model(x)
        auxiliary_loss = F.mse_loss(outputs[:, 1:], 3 * x)
        return F.mse_loss(outputs[:, :1], y) + anneal_linearly(progress, 100, 0.2) * auxiliary_loss

    x = sample_uniform_inputs(4)
    return make_single_epoch_task(
        partial(MLP, 4, 64, 5),
        x,
        compute_spring_position(x),
        compute_train_loss,
        compute_regression_error,
        **task_kwargs,
    )


def append_easy_class_feature(x):
    """Append a column whose sign is a class label, separable with a large margin."""
    offset = torch.rand(len(x), 1, generator=torch.Generator().manual_seed(1)) - 0.5
    return torch.cat([x, offset + 0.5 * offset.sign()], 1)


def compute_easy_class_loss(logits, x):
    return F.cross_entropy(logits, (x[:, -1] > 0).long())


def make_regression_with_easy_class_task(regression_weight, make_model):
    def compute_train_loss(model, x, y, progress):
        outputs = model(x)
        easy_loss = compute_easy_class_loss(outputs[:, 1:], x)
        return easy_loss + regression_weight * F.mse_loss(outputs[:, :1], y)

    x = sample_uniform_inputs(4)
    return make_single_epoch_task(
        make_model,
        append_easy_class_feature(x),
        compute_spring_position(x),
        compute_train_loss,
        compute_regression_error,
    )


class LowRankChange(nn.Module):
    def __init__(self, width=32, rank=8):
        super().__init__()
        self.lora_A = nn.Parameter(torch.randn(rank, width) / width**0.5)
        self.lora_B = nn.Parameter(torch.zeros(width, rank))

    def forward(self, x):
        return x @ self.lora_A.T @ self.lora_B.T


def make_lora_task():
    """LoRA factors learn a noise-free weight delta of rank 4."""
    left, right = torch.randn(2, 32, 4, generator=make_seeded_generator()) / 4
    x = sample_uniform_inputs(32)
    optimizer_overrides = {"lr": 0.01, "options": {"layout": {"lora_*": "out in"}}}
    return make_single_epoch_task(
        LowRankChange, x, x @ left @ right.T, None, None, optimizer_overrides=optimizer_overrides
    )


def make_noisy_targets_task():
    def compute_train_loss(model, x, y, progress):
        noise = anneal_geometrically(progress, 100, 0.001, 0, 0.4)
        return F.mse_loss(model(x), y + noise * torch.randn_like(y))

    x = sample_uniform_inputs(4)
    return make_single_epoch_task(
        partial(MLP, 4, 64, 1), x, compute_spring_position(x), compute_train_loss, None
    )


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = MLP(64, 64, 16), MLP(8, 64, 64)

    def forward(self, x):
        """Return the squared error of a sampled reconstruction, and the latent KL divergence."""
        mean, log_variance = self.encoder(x).chunk(2, 1)
        latent = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        return 10 * (self.decoder(latent) - x).square().sum(1).mean(), divergence


def make_autoencoder_task():
    def compute_train_loss(model, x, _, progress):
        reconstruction, divergence = model(x)
        return reconstruction + anneal_geometrically(progress, 1000, 1, 0, 0.3) * divergence

    x = load_photograph_patches()
    return make_single_epoch_task(
        Autoencoder, x, x, compute_train_loss, lambda model, x, _: sum(model(x))
    )


def compute_spring_quartiles(x):
    """Return the quartile of the spring's position: four classes that are hard to separate."""
    y = compute_spring_position(x)[:, 0]
    return torch.bucketize(y, y.quantile(torch.tensor([0.25, 0.5, 0.75])))


def compute_classification_error(model, x, labels):
    return F.cross_entropy(model(x)[:, :4], labels)


def make_distillation_task():
    """The temperature T increases, and the loss has no compensating factor of T²."""

    def compute_train_loss(model, x, logits, progress):
        inverse_temperature = anneal_geometrically(progress, 1, 1 / 50, 0.1, 0.3)
        return F.cross_entropy(
            inverse_temperature * model(x), (inverse_temperature * logits).softmax(1)
        )

    def compute_eval_loss(model, x, logits):
        return F.kl_div(model(x).log_softmax(1), logits.softmax(1), reduction="batchmean")

    x = sample_uniform_inputs(4)
    logits = 3 * torch.cat([compute_spring_position(x.roll(shift, 1)) for shift in range(4)], 1)
    return make_single_epoch_task(
        partial(MLP, 4, 64, 4), x, logits, compute_train_loss, compute_eval_loss
    )


def make_bandit_task():
    """A policy gradient with an entropy bonus. Evaluates the probability of a wrong action."""

    def compute_train_loss(model, x, best_action, progress):
        policy = torch.distributions.Categorical(logits=model(x))
        action = policy.sample()
        reward = (action == best_action).float()
        policy_objective = ((reward - reward.mean()) * policy.log_prob(action)).mean()
        return (
            -policy_objective
            - anneal_geometrically(progress, 100, 0.001, 0, 0.3) * policy.entropy().mean()
        )

    def compute_eval_loss(model, x, best_action):
        return 1 - model(x).softmax(1).gather(1, best_action[:, None]).mean()

    x = sample_uniform_inputs(4)
    return make_single_epoch_task(
        partial(MLP, 4, 64, 4),
        x,
        compute_spring_quartiles(x),
        compute_train_loss,
        compute_eval_loss,
    )


def make_annealed_easy_class_task():
    def compute_train_loss(model, x, labels, progress):
        outputs = model(x)
        easy_loss = compute_easy_class_loss(outputs[:, 4:], x)
        return (
            F.cross_entropy(outputs[:, :4], labels)
            + anneal_linearly(progress, 300, 0.2) * easy_loss
        )

    x = sample_uniform_inputs(4)
    inputs, make_model = append_easy_class_feature(x), partial(TwoHeads, 5, 4, 2)
    return make_single_epoch_task(
        make_model,
        inputs,
        compute_spring_quartiles(x),
        compute_train_loss,
        compute_classification_error,
    )


def make_annealed_classifier_task():
    """The loss is scaled down while the model is underconfident, so norm growth persists."""

    def compute_train_loss(model, x, labels, progress):
        loss_weight = anneal_geometrically(progress, 3000, 1, 0.1, 0.3)
        return loss_weight * compute_classification_error(model, x, labels)

    x = sample_uniform_inputs(4)
    return make_single_epoch_task(
        partial(MLP, 4, 64, 4),
        x,
        compute_spring_quartiles(x),
        compute_train_loss,
        compute_classification_error,
    )


def make_reversal_task():
    """A transformer quickly learns to reverse 8 digits, then keeps training at a constant lr."""
    step_count, batch_size = 4000, 32
    digits = torch.randint(
        10, (step_count * batch_size + 3000, 8), generator=make_seeded_generator()
    )
    inputs = torch.cat([digits, torch.full_like(digits, 10)], 1)

    def compute_eval_loss(model, x, reversed_digits, progress=None):
        return F.cross_entropy(model(x)[:, 8:].flatten(0, 1), reversed_digits.flatten())

    task_kwargs = {"step_count": step_count, "batch_size": batch_size, "lr_schedule": "constant"}
    task_kwargs["optimizer_overrides"] = {"weight_decay": 0.1}
    make_model = partial(SmallGPT, 32, 1, 16)
    return make_single_epoch_task(
        make_model, inputs, digits.flip(1), compute_eval_loss, compute_eval_loss, **task_kwargs
    )


DECAYING_GRADIENT_TASKS = {
    "physics-informed net": make_poisson_task,
    "auxiliary loss": make_auxiliary_loss_task,
    "auxiliary loss, with decay": partial(
        make_auxiliary_loss_task, optimizer_overrides={"weight_decay": 0.5}
    ),
    "second head, weight 0.01": partial(
        make_regression_with_easy_class_task, 1e-2, partial(TwoHeads, 5, 1, 2)
    ),
    "second head, weight 0.0001": partial(
        make_regression_with_easy_class_task, 1e-4, partial(TwoHeads, 5, 1, 2)
    ),
    "shared head, weight 0.0001": partial(
        make_regression_with_easy_class_task, 1e-4, partial(MLP, 5, 64, 3)
    ),
    "LoRA": make_lora_task,
    "noisy targets": make_noisy_targets_task,
    "autoencoder": make_autoencoder_task,
    "distillation": make_distillation_task,
    "bandit": make_bandit_task,
    "fading easy class": make_annealed_easy_class_task,
    "fading classifier": make_annealed_classifier_task,
}
CONVERGED_TASKS = {"reversal": make_reversal_task}
