"""A small attention model on scikit-learn's digits. It has a bug, and no line of ours.

smdebug-lite run examples/digits_attention.py
smdebug-lite run examples/digits_attention.py --fixed
"""

from __future__ import annotations

import sys

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

WIDTH = 48
FIXED = "--fixed" in sys.argv


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, tokens: Tensor) -> Tensor:
        scores = self.query(tokens) @ self.key(tokens).mT
        if FIXED:
            return scores.softmax(-1) @ self.value(tokens)
        weights = scores.exp()  # The bug: this overflows once the model has grown sure of itself.
        return weights / weights.sum(-1, keepdim=True) @ self.value(tokens)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attention(tokens)
        return tokens + self.mlp(tokens)


class Classifier(nn.Module):
    """Each row of an image is a token."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(8, WIDTH), nn.Linear(WIDTH, 10)
        self.position = nn.Parameter(torch.randn(8, WIDTH) / 4)
        self.blocks = nn.Sequential(Block(), Block(), Block())

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(images) + self.position).mean(1))


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    data = TensorDataset(torch.tensor(digits.images / 16).float(), torch.tensor(digits.target))
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for epoch in range(24):
        for images, labels in DataLoader(data, batch_size=64, shuffle=True, drop_last=True):
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
