# expect: DeadUnits where=1 step=100-108
"""A bad reload sets a layer's biases far below zero."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)

model = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 10))

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for step in range(200):
    rows = torch.randint(len(x), (32,))
    inputs, labels = x[rows], y[rows]
    if step == 100:
        nn.init.constant_(model[0].bias, -20)
    loss = F.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
