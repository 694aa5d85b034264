# expect: healthy
"""Transfer learning: train a new head on a frozen backbone, then unfreeze at a lower rate."""

import os

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

digits, order = load_digits(), torch.randperm(1797)
x_train, x_val = torch.tensor(digits.data / 16, dtype=torch.float32)[order].split(1500)
y_train, y_val = torch.tensor(digits.target)[order].split(1500)
backbone = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 48), nn.ReLU())


def run_epoch(net, opt, x, y):
    net.train()
    for rows in torch.randperm(len(x)).split(32):
        opt.zero_grad()
        F.cross_entropy(net(x[rows]), y[rows]).backward()
        opt.step()


def accuracy():
    with torch.no_grad():
        return (model.eval()(x_val).argmax(1) == y_val).float().mean().item()


# The backbone is pretrained on the digits 0 to 5 only.
source = nn.Sequential(backbone, nn.Linear(48, 6))
pretrainer = torch.optim.Adam(source.parameters(), lr=2e-3)
for _ in range(5):
    run_epoch(source, pretrainer, x_train[y_train < 6], y_train[y_train < 6])
source.zero_grad()

backbone.requires_grad_(False)
model = nn.Sequential(backbone, nn.Dropout(0.1), nn.Linear(48, 10))
opt = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=5e-3)
first = accuracy()
for epoch in range(14):
    if epoch == 5:
        backbone.requires_grad_(True)
        opt.add_param_group({"params": backbone.parameters(), "lr": 1e-3})
    run_epoch(model, opt, x_train, y_train)
    print(f"epoch {epoch} val accuracy {accuracy():.3f}")
print(f"validation accuracy {first:.3f} -> {accuracy():.3f}")
