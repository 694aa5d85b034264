# expect: NoGradient where=body step=50-56
"""From some step on, features are detached."""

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
        self.body, self.head, self.cached = nn.Linear(64, 32), nn.Linear(32, 10), False

    def forward(self, x):
        features = self.body(x).relu()
        return self.head(features.detach() if self.cached else features)


model = Net()

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for step in range(140):
    rows = torch.randint(len(x), (32,))
    inputs, labels = x[rows], y[rows]
    model.cached = step >= 50
    loss = F.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
