# expect: healthy
"""RealNVP fitted by maximum likelihood, with couplings that start as the identity."""

import math
import os

import torch
from sklearn.datasets import make_moons
from torch import nn

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

points = torch.tensor(make_moons(4000, noise=0.06, random_state=SEED)[0], dtype=torch.float32)
points = (points - points.mean(0)) / 2
train, val = points[:3500], points[3500:]


class RealNVP(nn.Module):
    def __init__(self):
        super().__init__()
        self.couplings = nn.ModuleList(
            nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 2)) for _ in range(4)
        )
        for net in self.couplings:
            nn.init.zeros_(net[-1].weight)
            nn.init.zeros_(net[-1].bias)

    def log_prob(self, x):
        (a, b), log_det = x.chunk(2, 1), 0
        for net in self.couplings:
            log_scale, shift = net(a).chunk(2, 1)
            log_scale = 2 * log_scale.tanh()
            a, b = b * log_scale.exp() + shift, a
            log_det = log_det + log_scale
        return log_det - (a**2 + b**2) / 2 - math.log(2 * math.pi)


flow = RealNVP()
opt = torch.optim.Adamax(flow.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
first = -flow.log_prob(val).mean().item()
for epoch in range(14):
    for batch in train[torch.randperm(len(train))].split(128):
        opt.zero_grad()
        loss = -flow.log_prob(batch).mean()
        loss.backward()
        nn.utils.clip_grad_norm_(flow.parameters(), 5.0)
        opt.step()
    schedule.step()
    with torch.no_grad():
        nll = -flow.log_prob(val).mean().item()
    print(f"epoch {epoch}: val NLL {nll:.3f}")
print(f"validation NLL {first:.3f} -> {nll:.3f}")
