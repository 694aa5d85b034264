# expect: healthy
"""Conditional flow matching from Gaussian noise to a ring of clusters, with Euler sampling."""

import math
import os

import torch
import torch.nn.functional as F
from torch import nn

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

angles = torch.arange(6) * math.pi / 3
centres = 3 * torch.stack([angles.cos(), angles.sin()], 1)
velocity = nn.Sequential(nn.Linear(3, 64), nn.ELU(), nn.Linear(64, 64), nn.ELU(), nn.Linear(64, 2))
opt = torch.optim.Adam(velocity.parameters(), 1e-2)


@torch.inference_mode()
def distance_to_clusters(steps=20):
    x = torch.randn(500, 2)
    for i in range(steps):
        x = x + velocity(F.pad(x, (0, 1), value=i / steps)) / steps
    return torch.cdist(x, centres).min(1).values.mean().item()


first = distance_to_clusters()
for step in range(800):
    x1 = centres[torch.randint(6, (192,))] + 0.15 * torch.randn(192, 2)
    x0, t = torch.randn_like(x1), torch.rand(192, 1)
    predicted = velocity(torch.cat([(1 - t) * x0 + t * x1, t], 1))
    loss = (predicted - (x1 - x0)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    if step % 200 == 0:
        print(f"{step}: loss {loss.item():.3f}")
print(f"distance of samples to the clusters {first:.3f} -> {distance_to_clusters():.3f}")
