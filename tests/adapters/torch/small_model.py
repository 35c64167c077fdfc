"""A small model, and helpers that train it on seeded batches."""

import torch
from torch import nn

from mimuon.adapters.torch import MiMuon


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.up = nn.Embedding(11, 8), nn.Linear(8, 20)
        self.down, self.head = nn.Linear(20, 8), nn.Linear(8, 11)

    def forward(self, tokens):
        return self.head(self.down(self.up(self.table(tokens)).tanh()))


class WithLoss(Net):
    """Returns its loss in a dict, as Hugging Face trainers expect."""

    def forward(self, labels):
        return {"loss": nn.functional.cross_entropy(super().forward(labels), labels)}


def make_lightning_module(**options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, step, _):
            return compute_loss(self.net, int(step))

        def configure_optimizers(self):
            return MiMuon(self, lr=0.02, **options)

    return Module()


def make_batch(step):
    return torch.randint(11, (32,), generator=torch.Generator().manual_seed(step))


def compute_loss(model, step):
    tokens = make_batch(step).to(next(model.parameters()).device)
    return nn.functional.cross_entropy(model(tokens).float(), (tokens * 3 + 1) % 11)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        compute_loss(model, step).backward()
        optimizer.step()


def make_trained_model(step_count=4, **options):
    optimizer = MiMuon(model := Net(), **{"lr": 0.02, **options})
    train(model, optimizer, range(step_count))
    return model, optimizer


def assert_bitwise_equal(actual, expected):
    """Assert that two models, optimizers or nested containers of tensors are bitwise equal."""
    if isinstance(actual, torch.optim.Optimizer):
        assert actual.state_dict()["param_groups"] == expected.state_dict()["param_groups"]
        actual, expected = actual.state_dict()["state"], expected.state_dict()["state"]
    elif isinstance(actual, nn.Module):
        actual, expected = actual.state_dict(), expected.state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def get_routes_by_name(optimizer):
    return {row.name: (row.route, row.shape) for row in optimizer.report().rows}
