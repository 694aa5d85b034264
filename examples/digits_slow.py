"""A small classifier that waits for its data. It has no line of ours.

smdebug-lite run examples/digits_slow.py
smdebug-lite run examples/digits_slow.py --fixed
"""

from __future__ import annotations

import sys
import time

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate


class RemoteDigits(Dataset[tuple[Tensor, Tensor]]):
    """Each image takes a millisecond to arrive, as from a network disk."""

    def __init__(self) -> None:
        digits = load_digits()
        self.images = torch.tensor(digits.data / 16).float()
        self.labels = torch.tensor(digits.target)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        time.sleep(0.001)
        return self.images[index], self.labels[index]


def main() -> None:
    torch.manual_seed(0)
    remote = RemoteDigits()
    data: Dataset[tuple[Tensor, ...]] = remote
    if "--fixed" in sys.argv:  # Fetch each image once.
        data = TensorDataset(*default_collate([remote[index] for index in range(len(remote))]))
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        for images, labels in DataLoader(data, batch_size=32, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()


if __name__ == "__main__":
    main()
