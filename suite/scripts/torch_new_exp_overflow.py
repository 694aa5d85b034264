# expect: NonFiniteOrigin where=pool step=64
"""Attention pooling with a hand-written softmax overflows on one loud batch."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)
x = x.reshape(-1, 8, 8)


class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(16, 1)

    def forward(self, x):
        weights = self.score(x).exp()
        return (weights / weights.sum(1, keepdim=True) * x).sum(1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.pool, self.head = nn.Linear(8, 16), Pool(), nn.Linear(16, 10)

    def forward(self, x):
        return self.head(self.pool(self.rows(x)))


model = Net()

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for step in range(90):
    rows = torch.randint(len(x), (32,))
    inputs, labels = x[rows], y[rows]
    if step == 64:
        inputs = (inputs - 0.5) * 1e4
    loss = F.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
