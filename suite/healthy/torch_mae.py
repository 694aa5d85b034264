# expect: healthy
"""Masked autoencoder that encodes the visible patches and reconstructs the hidden ones."""

import math
import os

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

images = torch.tensor(load_digits().data / 16, dtype=torch.float32)[torch.randperm(1797)]
patches = F.unfold(images.view(-1, 1, 8, 8), (2, 4), stride=(2, 4)).mT


class MAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(8, 24), nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 8))
        self.mask_token = nn.Parameter(torch.zeros(1, 1, 24))
        self.position = nn.Parameter(0.5 * torch.randn(8, 24))
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.encoder = nn.TransformerEncoderLayer(24, 2, 48, **options)
        self.decoder = nn.TransformerEncoderLayer(24, 2, 48, **options)

    def forward(self, x):
        rows = torch.arange(len(x))[:, None]
        seen, hidden = torch.rand(len(x), 8).argsort(1).chunk(2, 1)
        latent = self.encoder(self.embed(x[rows, seen]) + self.position[seen])
        tokens = torch.cat([latent, self.mask_token + self.position[hidden]], 1)
        return ((self.head(self.decoder(tokens)[:, 4:]) - x[rows, hidden]) ** 2).mean()


model = MAE()
opt = torch.optim.AdamW(model.parameters(), lr=6e-3, betas=(0.9, 0.95), weight_decay=0.05)
warmup = torch.optim.lr_scheduler.LinearLR(opt, 0.1, total_iters=15)
cosine = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 173)
schedule = torch.optim.lr_scheduler.SequentialLR(opt, [warmup, cosine], [15])
with torch.no_grad():
    first = model(patches[1500:]).item()
for _ in range(4):
    for batch in DataLoader(patches[:1500], batch_size=32, shuffle=True):
        loss = model(batch)
        if not math.isfinite(loss.item()):
            raise SystemExit("loss is not finite")
        opt.zero_grad()
        loss.backward()
        opt.step()
        schedule.step()
with torch.no_grad():
    print(f"held-out reconstruction error {first:.3f} -> {model(patches[1500:]).item():.3f}")
