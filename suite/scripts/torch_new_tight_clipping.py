# expect: LossNotMoving where=optimizer
"""Gradients are clipped to next to nothing."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)
x = x.reshape(-1, 1, 8, 8)

model = nn.Sequential(
    nn.Conv2d(1, 8, 3), nn.GELU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 10)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _step in range(150):
    rows = torch.randint(len(x), (32,))
    inputs, labels = x[rows], y[rows]
    loss = F.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1e-5)
    optimizer.step()
