# expect: NotUpdated where=conv2
"""The optimizer's groups list every layer but one."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)
x = x.reshape(-1, 1, 8, 8)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 6, 3), nn.Conv2d(6, 8, 3)
        self.norm, self.fc = nn.BatchNorm2d(8), nn.Linear(128, 10)

    def forward(self, x):
        return self.fc(F.relu(self.norm(self.conv2(F.relu(self.conv1(x))))).flatten(1))


model = Net()
optimizer = torch.optim.AdamW(
    [{"params": part.parameters()} for part in (model.conv1, model.norm, model.fc)]
)

for _step in range(100):
    rows = torch.randint(len(x), (16,))
    inputs, labels = x[rows], y[rows]
    loss = F.cross_entropy(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
