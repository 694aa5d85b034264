# expect: healthy
"""DCGAN on digits, with separate backward passes for the real and the fake batch."""

import os

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

images = torch.tensor(load_digits().images / 8 - 1, dtype=torch.float32)[:, None]
net_g = nn.Sequential(
    nn.ConvTranspose2d(12, 16, 4, bias=False),
    nn.BatchNorm2d(16),
    nn.ReLU(True),
    nn.ConvTranspose2d(16, 1, 4, 2, 1),
    nn.Tanh(),
)
net_d = nn.Sequential(
    nn.Conv2d(1, 16, 4, 2, 1),
    nn.LeakyReLU(0.2, True),
    nn.Conv2d(16, 1, 4),
    nn.Flatten(0),
    nn.Sigmoid(),
)
for layer in [*net_g, *net_d]:
    if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        nn.init.normal_(layer.weight, 0.0, 0.02)
opt_g = torch.optim.Adam(net_g.parameters(), lr=2e-3, betas=(0.5, 0.999))
opt_d = torch.optim.Adam(net_d.parameters(), lr=2e-3, betas=(0.5, 0.999))
criterion, fixed_noise = nn.BCELoss(), torch.randn(500, 12, 1, 1)
ones, zeros = torch.ones(32), torch.zeros(32)


@torch.no_grad()
def moment_gap():
    fake = net_g(fixed_noise)
    return ((fake.mean(0) - images.mean(0)).norm() + (fake.std(0) - images.std(0)).norm()).item()


first = moment_gap()
for epoch in range(6):
    for real in DataLoader(images, batch_size=32, shuffle=True, drop_last=True):
        net_d.zero_grad()
        err_real = criterion(net_d(real), ones)
        err_real.backward()
        fake = net_g(torch.randn(32, 12, 1, 1))
        err_fake = criterion(net_d(fake.detach()), zeros)
        err_fake.backward()
        opt_d.step()

        net_g.zero_grad()
        err_g = criterion(net_d(fake), ones)
        err_g.backward()
        opt_g.step()
    print(f"[{epoch}] loss_d {(err_real + err_fake).item():.3f} loss_g {err_g.item():.3f}")
print(f"gap in pixel means and spreads {first:.3f} -> {moment_gap():.3f}")
