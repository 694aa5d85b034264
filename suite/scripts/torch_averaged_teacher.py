# expect: healthy
"""A student follows the moving average of itself, which gets no gradient."""

import copy

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
        self.average = copy.deepcopy(self.student)

    def forward(self, x):
        with torch.no_grad():
            target = self.average(x)
        return self.student(x + 0.1 * torch.randn_like(x)), target


model = Net()

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for _step in range(150):
    rows = torch.randint(len(x), (32,))
    inputs, labels = x[rows], y[rows]
    logits, target = model(inputs)
    loss = F.cross_entropy(logits, labels) + 0.1 * F.mse_loss(logits, target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        for kept, new in zip(model.average.parameters(), model.student.parameters(), strict=True):
            kept.lerp_(new, 0.05)
