# expect: healthy
"""A router leaves some of its experts without work."""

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
        self.router = nn.Linear(64, 6)
        self.parts = nn.ModuleList(nn.Linear(64, 10) for _ in range(6))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(1).max(1)
        out = x.new_zeros(len(x), 10)
        for n in chosen.unique().tolist():
            out[chosen == n] = self.parts[n](x[chosen == n]) * weights[chosen == n, None]
        return out


model = Net()

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for _step in range(150):
    rows = torch.randint(len(x), (32,))
    inputs, labels = x[rows], y[rows]
    loss = F.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
