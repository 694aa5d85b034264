# expect: healthy
"""A second optimizer goes on from a converged model, and its loss is flat."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)

model = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 10))

optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for step in range(260):
    rows = torch.randint(len(x), (32,))
    inputs, labels = x[rows], y[rows]
    if step == 100:
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    loss = F.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
