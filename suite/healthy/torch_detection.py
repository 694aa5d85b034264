# expect: healthy
"""One-stage grid detector trained on the sum of objectness, box and class losses."""

import os

import torch
import torch.nn.functional as F
from torch import nn

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)


def scenes(n):
    """Draw one coloured rectangle on each noisy 16 by 16 image."""
    centre, size = 3 + 10 * torch.rand(n, 2), 3 + 3 * torch.rand(n, 2)
    inside = (size[..., None] / 2 + 0.5 - (torch.arange(16) + 0.5 - centre[..., None]).abs()).clamp(
        0, 1
    )
    label = torch.randint(3, (n,))
    shape = inside[:, 0, None, :, None] * inside[:, 1, None, None, :]
    images = F.one_hot(label, 3)[..., None, None] * shape + 0.05 * torch.randn(n, 3, 16, 16)
    cell = (centre // 4).long()
    return images, 4 * cell[:, 0] + cell[:, 1], torch.cat([centre % 4, size], 1) / 4, label


def block(n_in, n_out, stride):
    return nn.Conv2d(n_in, n_out, 3, stride, 1, bias=False), nn.BatchNorm2d(n_out), nn.SiLU()


model = nn.Sequential(*block(3, 8, 2), *block(8, 16, 2), *block(16, 16, 1), nn.Conv2d(16, 8, 1))
nn.init.constant_(model[-1].bias[:1], -2.7)
opt = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, nesterov=True, weight_decay=5e-4)
schedule = torch.optim.lr_scheduler.MultiStepLR(opt, [140, 180])
val = scenes(200)


@torch.no_grad()
def hit_rate():
    images, cell, box, label = val
    out = model.eval()(images).flatten(2)
    best = out[:, 0].argmax(1)
    found = out[torch.arange(len(out)), :, best]
    close = (found[:, 1:5] - box).abs().mean(1) < 0.25
    return ((best == cell) & close & (found[:, 5:].argmax(1) == label)).float().mean().item()


first = hit_rate()
model.train()
for step in range(200):
    images, cell, box, label = scenes(16)
    out = model(images).flatten(2)
    positive = out[torch.arange(16), :, cell]
    losses = {
        "obj": 4 * F.binary_cross_entropy_with_logits(out[:, 0], F.one_hot(cell, 16).float()),
        "box": 2 * F.smooth_l1_loss(positive[:, 1:5], box, beta=0.2),
        "cls": F.cross_entropy(positive[:, 5:], label),
    }
    opt.zero_grad()
    sum(losses.values()).backward()
    opt.step()
    schedule.step()
    if step % 50 == 0:
        print(step, {name: round(value.item(), 3) for name, value in losses.items()})
print(f"objects found {first:.3f} -> {hit_rate():.3f}")
