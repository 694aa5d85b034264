# expect: healthy
"""Second-order MAML for few-shot regression of sine waves."""

import math
import os
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

SEED = int(os.environ.get("SEED", 0))
random.seed(SEED)
torch.manual_seed(SEED)

model = nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
meta_opt = torch.optim.Adam(model.parameters(), lr=5e-3)


def sample_task():
    x = 6 * torch.rand(20, 1) - 3
    y = random.uniform(0.5, 3) * torch.sin(x + random.uniform(0, math.pi / 2))
    return x[:10], y[:10], x[10:], y[10:]


def query_loss(task, second_order):
    support_x, support_y, query_x, query_y = task
    weights = dict(model.named_parameters())
    inner = F.mse_loss(model(support_x), support_y)
    grads = torch.autograd.grad(inner, list(weights.values()), create_graph=second_order)
    fast = {name: w - 0.02 * g for (name, w), g in zip(weights.items(), grads, strict=True)}
    return F.mse_loss(torch.func.functional_call(model, fast, query_x), query_y)


def meta_test():
    return np.mean([query_loss(task, second_order=False).item() for task in test_tasks])


test_tasks = [sample_task() for _ in range(30)]
first = meta_test()
for iteration in range(1, 201):
    meta_opt.zero_grad()
    meta_loss = torch.stack([query_loss(sample_task(), True) for _ in range(4)]).mean()
    meta_loss.backward()
    meta_opt.step()
    if iteration % 50 == 0:
        print(f"iteration {iteration}: meta loss {meta_loss.item():.3f}")
print(f"error after adaptation {first:.3f} -> {meta_test():.3f}")
