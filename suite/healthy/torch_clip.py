# expect: healthy
"""CLIP-style image and caption towers with a learned temperature, under bfloat16 autocast."""

import math
import os

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

digits, order = load_digits(), torch.randperm(1797)
x_train, x_val = torch.tensor(digits.data / 16, dtype=torch.float32)[order].split(1500)
y_train, y_val = torch.tensor(digits.target)[order].split(1500)


def caption(labels):
    """Give each label its own word, among two filler words."""
    return torch.cat([torch.randint(10, 20, (len(labels), 2)), labels[:, None]], 1)


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        self.visual = nn.Sequential(nn.Linear(64, 48), nn.GELU(), nn.Linear(48, 16, bias=False))
        self.text = nn.Sequential(nn.EmbeddingBag(20, 24), nn.LayerNorm(24), nn.Linear(24, 16))
        self.logit_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def forward(self, images, texts):
        similarity = F.normalize(self.visual(images)) @ F.normalize(self.text(texts)).T
        return self.logit_scale.exp() * similarity


@torch.no_grad()
def zero_shot():
    return (model(x_val, prompts).argmax(1) == y_val).float().mean().item()


model, prompts = Clip(), caption(torch.arange(10))
loader = DataLoader(TensorDataset(x_train, y_train), batch_size=32, shuffle=True, drop_last=True)
opt = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.98), eps=1e-6)
first = zero_shot()
for _ in range(7):
    for images, labels in loader:
        opt.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            logits, pairs = model(images, caption(labels)), torch.arange(len(images))
            loss = (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2
        loss.backward()
        opt.step()
        with torch.no_grad():
            model.logit_scale.clamp_(0, math.log(100))
print(f"prompt accuracy {first:.3f} -> {zero_shot():.3f}")
