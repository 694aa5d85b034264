# expect: NonFiniteOrigin where=loss_function step=70
"""The loss is averaged over a mask that is empty once."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)

model = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 10))

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for step in range(100):
    rows = torch.randint(len(x), (32,))
    inputs, labels = x[rows], y[rows]
    mask = (labels >= 0) * float(step != 70)
    loss = (F.cross_entropy(model(inputs), labels, reduction="none") * mask).sum() / mask.sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
