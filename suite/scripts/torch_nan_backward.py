# expect: NonFiniteOrigin where=root step=0
"""A square root of zero has no finite slope."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)


class Root(nn.Module):
    def __init__(self):
        super().__init__()
        self.power = 0.5

    def forward(self, x):
        return x.pow(2).pow(self.power)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.root, self.head = nn.Linear(64, 32), Root(), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.root(self.hidden(x) * (x[:, :32] > 0)))


model = Net()

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for _step in range(40):
    rows = torch.randint(len(x), (32,))
    inputs, labels = x[rows], y[rows]
    loss = F.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
