# expect: healthy
"""WGAN with a gradient penalty and five critic updates for each generator update."""

import os

import torch
import torch.nn.functional as F
from torch import nn

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

mixing, offset = torch.randn(4, 8) / 2, torch.randn(8)


def sample_real(n):
    return torch.randn(n, 4) @ mixing + offset


def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 48), nn.LeakyReLU(0.2), nn.Linear(48, n_out))


generator, critic = mlp(8, 8), mlp(8, 1)
opt_g = torch.optim.Adam(generator.parameters(), lr=3e-3, betas=(0.0, 0.9))
opt_c = torch.optim.Adam(critic.parameters(), lr=5e-3, betas=(0.0, 0.9))
directions = F.normalize(torch.randn(8, 64), dim=0)


@torch.no_grad()
def sliced_wasserstein():
    real, fake = sample_real(500) @ directions, generator(torch.randn(500, 8)) @ directions
    return (real.sort(0).values - fake.sort(0).values).abs().mean().item()


first = sliced_wasserstein()
for _ in range(170):
    critic.requires_grad_(True)
    for _ in range(5):
        real, fake = sample_real(64), generator(torch.randn(64, 8)).detach()
        between = torch.lerp(real, fake, torch.rand(64, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        opt_c.zero_grad()
        (critic(fake).mean() - critic(real).mean() + penalty).backward()
        opt_c.step()
    critic.requires_grad_(False)
    opt_g.zero_grad()
    (-critic(generator(torch.randn(64, 8))).mean()).backward()
    opt_g.step()
print(f"sliced Wasserstein distance {first:.3f} -> {sliced_wasserstein():.3f}")
