# expect: healthy
"""Four micro-batches make an update."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)

model = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 10))

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for step in range(480):
    rows = torch.randint(len(x), (8,))
    inputs, labels = x[rows], y[rows]
    loss = F.cross_entropy(model(inputs), labels)
    (loss / 4).backward()
    if step % 4 == 3:
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
