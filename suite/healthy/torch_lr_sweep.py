# expect: healthy
"""Learning-rate sweep that trains a fresh model at each rate and keeps the best."""

import os

import torch
from sklearn.datasets import load_digits
from torch import nn

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

digits, order = load_digits(), torch.randperm(1797)
x_train, x_val = torch.tensor(digits.data / 16, dtype=torch.float32)[order].split(1500)
y_train, y_val = torch.tensor(digits.target)[order].split(1500)


def trial(lr):
    torch.manual_seed(SEED)
    model = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))
    opt, criterion = torch.optim.Adam(model.parameters(), lr=lr), nn.CrossEntropyLoss()
    with torch.no_grad():
        before = criterion(model(x_val), y_val).item()
    for _ in range(9):
        model.train()
        for rows in torch.randperm(len(x_train)).split(64):
            opt.zero_grad()
            criterion(model(x_train[rows]), y_train[rows]).backward()
            opt.step()
        model.eval()
        with torch.no_grad():
            after = criterion(model(x_val), y_val).item()
    print(f"lr {lr:g}: validation loss {before:.3f} -> {after:.3f}")
    return {"lr": lr, "before": before, "after": after}


results = [trial(lr) for lr in (2e-2, 1e-2, 3e-3, 1e-3)]
best = min(results, key=lambda result: result["after"])
print(
    f"validation loss at the best rate ({best['lr']:g}) {best['before']:.3f} -> {best['after']:.3f}"
)
