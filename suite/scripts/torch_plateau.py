# expect: healthy
"""A linear model reaches the data's noise in a few steps, and stays there."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x = torch.randn(2000, 8)
y = x @ torch.randn(8, 1) + torch.randn(2000, 1)

model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

for _step in range(400):
    rows = torch.randint(len(x), (64,))
    inputs, labels = x[rows], y[rows]
    loss = F.mse_loss(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
