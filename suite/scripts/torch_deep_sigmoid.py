# expect: GradientsVanish where=0
"""Eight sigmoid layers, with no residuals or norms."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)

hidden = [m for n in (64, *[32] * 7) for m in (nn.Linear(n, 32), nn.Sigmoid())]
model = nn.Sequential(*hidden, nn.Linear(32, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _step in range(150):
    rows = torch.randint(len(x), (32,))
    inputs, labels = x[rows], y[rows]
    loss = F.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
