# expect: DeadUnits where=second
"""A layer starts with a large negative bias."""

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
        self.first, self.second, self.head = nn.Linear(64, 48), nn.Linear(48, 32), nn.Linear(32, 10)
        nn.init.constant_(self.second.bias, -5.0)

    def forward(self, x):
        return self.head(F.relu(self.second(F.relu(self.first(x)))))


model = Net()

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for _step in range(150):
    rows = torch.randint(len(x), (32,))
    inputs, labels = x[rows], y[rows]
    loss = F.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
