# expect: healthy
"""SimCLR with the NT-Xent loss, monitored by nearest neighbours across augmented views."""

import os

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

digits, order = load_digits(), torch.randperm(1797)
x_train, x_val = torch.tensor(digits.data / 16, dtype=torch.float32)[order].split(1500)
y_train, y_val = torch.tensor(digits.target)[order].split(1500)


def augment(x):
    return x * (torch.rand_like(x) > 0.2) * (
        0.6 + 0.8 * torch.rand(len(x), 1)
    ) + 0.15 * torch.randn_like(x)


encoder = nn.Sequential(
    nn.Linear(64, 96, bias=False), nn.BatchNorm1d(96), nn.ReLU(), nn.Linear(96, 48)
)
projector = nn.Sequential(nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 24))
model = nn.Sequential(encoder, projector)
loader = DataLoader(x_train, batch_size=64, shuffle=True, drop_last=True)
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, T_max=16)
views = augment(x_val), augment(x_val)


@torch.no_grad()
def top1():
    model.eval()
    a, b = (F.normalize(model(view)) for view in views)
    return ((a @ b.T).argmax(1) == torch.arange(len(a))).float().mean().item()


first = top1()
for epoch in range(16):
    model.train()
    for x in loader:
        z = F.normalize(model(torch.cat([augment(x), augment(x)])))
        logits = (z @ z.T / 0.2).masked_fill(torch.eye(len(z), dtype=torch.bool), -1e9)
        loss = F.cross_entropy(logits, torch.arange(len(z)).roll(len(x)))
        opt.zero_grad()
        loss.backward()
        opt.step()
    schedule.step()
    print(f"epoch {epoch} loss {loss.item():.3f} top1 {top1():.3f}")
print(f"held-out contrastive top-1 {first:.3f} -> {top1():.3f}")
