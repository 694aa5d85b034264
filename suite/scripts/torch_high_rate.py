# expect: Divergence step=0-10
"""A regression with too high a learning rate overflows."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes
from torch import nn

torch.manual_seed(0)
x, y = load_diabetes(return_X_y=True)
x, y = torch.tensor(x * 21).float(), torch.tensor(y / 100).float()

model = nn.Sequential(nn.Linear(10, 32), nn.GELU(), nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.9)

for _step in range(80):
    rows = torch.randint(len(x), (32,))
    inputs, labels = x[rows], y[rows]
    loss = F.mse_loss(model(inputs)[:, 0], labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
