# expect: healthy
"""An adapter starts at zero, so that half of it first gets no gradient."""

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
        self.base, self.head = nn.Linear(64, 48).requires_grad_(False), nn.Linear(48, 10)
        self.down, self.up = nn.Linear(64, 4, bias=False), nn.Linear(4, 48, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.head(F.relu(self.base(x) + self.up(self.down(x))))


model = Net()

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for _step in range(150):
    rows = torch.randint(len(x), (32,))
    inputs, labels = x[rows], y[rows]
    loss = F.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
