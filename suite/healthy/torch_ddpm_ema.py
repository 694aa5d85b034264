# expect: healthy
"""DDPM noise prediction on two moons, with an EMA copy of the weights for evaluation."""

import copy
import os

import torch
import torch.nn.functional as F
from sklearn.datasets import make_moons
from torch import nn

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

T = 50
points = torch.tensor(make_moons(5000, noise=0.05, random_state=SEED)[0], dtype=torch.float32)
points = (points - points.mean(0)) / points.std(0)
alpha_bar = torch.cumprod(1 - torch.linspace(1e-3, 0.2, T), 0)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("freqs", torch.logspace(0, -2, 8))
        self.net = nn.Sequential(
            nn.Linear(18, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2)
        )

    def forward(self, x, t):
        angles = t[:, None] * self.freqs
        return self.net(torch.cat([x, angles.sin(), angles.cos()], 1))


def add_noise(x0):
    t, noise = torch.randint(T, (len(x0),)), torch.randn_like(x0)
    kept = alpha_bar[t, None]
    return kept.sqrt() * x0 + (1 - kept).sqrt() * noise, t, noise


model = Denoiser()
ema = copy.deepcopy(model).eval().requires_grad_(False)
opt = torch.optim.Adam(model.parameters(), lr=2e-3)
val_x, val_t, val_noise = add_noise(points[4000:])
first = F.mse_loss(ema(val_x, val_t), val_noise)
for step in range(700):
    noisy, t, noise = add_noise(points[torch.randint(4000, (128,))])
    loss = F.mse_loss(model(noisy, t), noise)
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    with torch.no_grad():
        for average, live in zip(ema.parameters(), model.parameters(), strict=True):
            average.lerp_(live, 1 - min(0.995, (1 + step) / (10 + step)))
print(f"EMA denoising error {first:.3f} -> {F.mse_loss(ema(val_x, val_t), val_noise):.3f}")
