"""The handwritten digits of Alpaydin and Kaynak (UCI), as scikit-learn ships them, and an MLP."""

import torch
from sklearn.datasets import load_digits
from torch import nn


def load_shuffled_digits():
    """Return 1,797 images of shape (1, 8, 8), and their labels."""
    dataset = load_digits()
    indices = torch.randperm(len(dataset.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(dataset.images / 16, dtype=torch.float32)[:, None]
    return images[indices], torch.tensor(dataset.target)[indices]


class MLP(nn.Module):
    def __init__(self, in_features=64, width=96, out_features=10):
        super().__init__()
        self.blocks = nn.Sequential(
            nn.Flatten(),
            nn.Linear(in_features, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
        )
        self.head = nn.Linear(width, out_features)

    def forward(self, x):
        return self.head(self.blocks(x))
