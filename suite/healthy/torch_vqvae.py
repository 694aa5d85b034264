# expect: healthy
"""VQ-VAE with a straight-through estimator and codebook and commitment losses."""

import os

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

images = torch.tensor(load_digits().data / 16, dtype=torch.float32)[torch.randperm(1797)]
train, val = images[:1500], images[1500:]


class VQVAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32))
        self.decoder = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64))
        self.codebook = nn.Embedding(32, 4)
        nn.init.uniform_(self.codebook.weight, -0.2, 0.2)

    def forward(self, x):
        z = self.encoder(x).view(-1, 4)
        codes = torch.cdist(z.detach(), self.codebook.weight.detach()).argmin(1)
        nearest = self.codebook(codes)
        vq_loss = F.mse_loss(nearest, z.detach()) + 0.25 * F.mse_loss(z, nearest.detach())
        return self.decoder((z + (nearest - z).detach()).view(-1, 32)), vq_loss, codes


@torch.no_grad()
def validate():
    rebuilt, _, codes = model(val)
    print(f"codes in use: {len(codes.unique())}")
    return F.mse_loss(rebuilt, val).item()


model, variance = VQVAE(), train.var()
opt = torch.optim.Adam(model.parameters(), lr=2e-3, amsgrad=True)
errors = [validate()]
for step in range(1, 601):
    x = train[torch.randint(len(train), (48,))]
    rebuilt, vq_loss, _ = model(x)
    opt.zero_grad()
    (F.mse_loss(rebuilt, x) / variance + vq_loss).backward()
    opt.step()
    if step % 100 == 0:
        errors.append(validate())
print(f"reconstruction error {errors[0]:.4f} -> {errors[-1]:.4f}")
