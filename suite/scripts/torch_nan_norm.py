# expect: NonFiniteOrigin where=norm step=90
"""A hand-written norm has no epsilon, and meets a blank image."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(32))

    def forward(self, x):
        return self.scale * x / x.norm(dim=1, keepdim=True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Linear(64, 32, bias=False), Norm(), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.norm(self.embed(x)))


model = Net()

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for step in range(120):
    rows = torch.randint(len(x), (32,))
    inputs, labels = x[rows], y[rows]
    if step == 90:
        inputs[0] = 0
    loss = F.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
