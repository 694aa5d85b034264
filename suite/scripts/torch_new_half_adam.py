# expect: NonFiniteOrigin where=0.weight step=0
"""Adam's epsilon rounds to zero in float16."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)
x = x.half()

model = nn.Sequential(nn.Linear(64, 24), nn.SiLU(), nn.Linear(24, 10)).half()
optimizer = torch.optim.Adam(model.parameters())

for _step in range(30):
    rows = torch.randint(len(x), (32,))
    inputs, labels = x[rows], y[rows]
    loss = F.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
