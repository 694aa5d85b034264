# expect: healthy
"""Character-level MLP from bare tensors, with hand-written SGD and no optimizer."""

import math
import os
import random

import numpy as np
import torch
import torch.nn.functional as F

SEED = int(os.environ.get("SEED", 0))
random.seed(SEED)
np.random.seed(SEED)
torch.manual_seed(SEED)

VOCAB, CONTEXT = 16, 3
odds = np.random.dirichlet(np.full(VOCAB, 0.15), size=VOCAB)
text = [0]
for _ in range(12000):
    text += random.choices(range(VOCAB), odds[text[-1]])
windows = torch.tensor(text).unfold(0, CONTEXT + 1, 1)
train, dev = windows[:10000], windows[10000:]

table = torch.randn(VOCAB, 8)
w1, b1 = torch.randn(8 * CONTEXT, 48) / math.sqrt(8 * CONTEXT), torch.zeros(48)
w2, b2 = 0.01 * torch.randn(48, VOCAB), torch.zeros(VOCAB)
parameters = [p.requires_grad_() for p in (table, w1, b1, w2, b2)]


def loss_on(rows):
    hidden = torch.tanh(table[rows[:, :-1]].flatten(1) @ w1 + b1)
    return F.cross_entropy(hidden @ w2 + b2, rows[:, -1])


first = loss_on(dev).item()
for step in range(1400):
    loss = loss_on(train[torch.randint(len(train), (32,))])
    for p in parameters:
        p.grad = None
    loss.backward()
    lr = 0.2 if step < 1000 else 0.02
    for p in parameters:
        p.data -= lr * p.grad
    if step % 350 == 0:
        print(f"{step:5d}: {loss.item():.4f}")
print(f"dev loss {first:.3f} -> {loss_on(dev).item():.3f}")
