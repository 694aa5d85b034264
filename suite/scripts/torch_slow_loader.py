# expect: InputBound where=data
"""Each example is read from slow storage."""

import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)


class Remote(torch.utils.data.Dataset):
    def __len__(self):
        return 480

    def __getitem__(self, n):
        time.sleep(0.003)
        return x[n], y[n]


model = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 10))

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for inputs, labels in torch.utils.data.DataLoader(Remote(), batch_size=8, shuffle=True):
    optimizer.zero_grad()
    F.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
