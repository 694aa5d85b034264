# expect: LossSpike step=111
"""One target of a forecaster is the placeholder for a missing reading."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
wave = torch.sin(torch.arange(600) / 5) + 0.1 * torch.randn(600)
windows = wave.unfold(0, 7, 1)
x, y = windows[:, :-1, None], windows[:, -1]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.out = nn.GRU(1, 12, batch_first=True), nn.Linear(12, 1)

    def forward(self, x):
        return self.out(self.gru(x)[0][:, -1])[:, 0]


model = Net()

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for step in range(150):
    rows = torch.randint(len(x), (16,))
    inputs, labels = x[rows], y[rows]
    if step == 111:
        labels[0] = -99
    loss = F.mse_loss(model(inputs), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
