# expect: healthy
"""BYOL with a momentum target network and a nearest-neighbour monitor."""

import copy
import math
import os

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

STEPS = 250
digits, order = load_digits(), torch.randperm(1797)
x_train, x_val = torch.tensor(digits.data / 16, dtype=torch.float32)[order].split(1500)
y_train, y_val = torch.tensor(digits.target)[order].split(1500)


def augment(x):
    return x * (torch.rand_like(x) > 0.15) + 0.2 * torch.randn_like(x)


def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, n_out))


online, predictor = nn.Sequential(mlp(64, 32), mlp(32, 16)), mlp(16, 16)
target = copy.deepcopy(online).requires_grad_(False)
opt = torch.optim.AdamW([*online.parameters(), *predictor.parameters()], lr=2e-3)
queries = augment(x_val)


@torch.no_grad()
def knn_accuracy():
    online.eval()
    similarity = F.normalize(online[0](queries)) @ F.normalize(online[0](x_train)).T
    online.train()
    return (y_train[similarity.topk(5).indices].mode().values == y_val).float().mean().item()


first = knn_accuracy()
for step in range(STEPS):
    x = x_train[torch.randint(len(x_train), (64,))]
    v1, v2 = augment(x), augment(x)
    p1, p2 = predictor(online(v1)), predictor(online(v2))
    with torch.no_grad():
        z1, z2 = target(v1), target(v2)
    loss = (4 - 2 * F.cosine_similarity(p1, z2) - 2 * F.cosine_similarity(p2, z1)).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    tau = 1 - 0.01 * (1 + math.cos(math.pi * step / STEPS))
    for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
        slow.data = tau * slow.data + (1 - tau) * fast.data
print(f"kNN accuracy {first:.3f} -> {knn_accuracy():.3f}")
