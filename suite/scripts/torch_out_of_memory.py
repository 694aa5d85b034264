# expect: OutOfMemory step=30
"""One batch asks for more memory than there can be."""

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
        self.head, self.copies = nn.Linear(64, 10), 1

    def forward(self, x):
        return self.head(x.repeat(self.copies, 1, 1).mean(0))


model = Net()

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for step in range(40):
    rows = torch.randint(len(x), (32,))
    inputs, labels = x[rows], y[rows]
    model.copies = 10**13 if step == 30 else 1
    loss = F.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
