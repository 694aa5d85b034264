# expect: healthy
"""LoRA adapters on a frozen model, with gradient accumulation and bfloat16 autocast."""

import os

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

digits, order = load_digits(), torch.randperm(1797)
x_train, x_val = torch.tensor(digits.data / 16, dtype=torch.float32)[order].split(1500)
y_train, y_val = torch.tensor(digits.target)[order].split(1500)


class LoRA(nn.Module):
    def __init__(self, base, rank=8, alpha=16):
        super().__init__()
        self.base, self.scale, self.dropout = base, alpha / rank, nn.Dropout(0.05)
        self.lora_a = nn.Linear(base.in_features, rank, bias=False)
        self.lora_b = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, x):
        return self.base(x) + self.scale * self.lora_b(self.lora_a(self.dropout(x)))


def mirror(x):
    return x.view(-1, 8, 8).flip(2).flatten(1)


@torch.no_grad()
def accuracy():
    return (model.eval()(mirror(x_val)).argmax(1) == y_val).float().mean().item()


model = nn.Sequential(nn.Linear(64, 48), nn.GELU(), nn.Linear(48, 48), nn.GELU(), nn.Linear(48, 10))
opt = torch.optim.AdamW(model.parameters(), lr=5e-3)
for rows in torch.randint(len(x_train), (150, 64)):
    F.cross_entropy(model(x_train[rows]), y_train[rows]).backward()
    opt.step()
    opt.zero_grad()

model.requires_grad_(False)
model[0], model[2] = LoRA(model[0]), LoRA(model[2])
opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=4e-3)
schedule = torch.optim.lr_scheduler.LinearLR(opt, 1.0, 0.0, total_iters=150)
first = accuracy()
model.train()
for micro_step, rows in enumerate(torch.randint(len(x_train), (450, 16)), 1):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = F.cross_entropy(model(mirror(x_train[rows])), y_train[rows]) / 3
    loss.backward()
    if micro_step % 3 == 0:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        schedule.step()
        opt.zero_grad()
print(f"accuracy on mirrored digits {first:.3f} -> {accuracy():.3f}")
