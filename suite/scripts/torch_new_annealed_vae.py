# expect: healthy
"""A VAE whose loss rises again as the weight of its KL term is raised."""

import torch
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 12))
        self.decoder = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 64))

    def forward(self, x):
        mean, spread = self.encoder(x).chunk(2, 1)
        kl = (mean**2 + spread.exp() - 1 - spread).sum(1).mean() / 2
        return self.decoder(mean + torch.randn_like(mean) * (spread / 2).exp()), kl


model = Net()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for step in range(300):
    rows = torch.randint(len(x), (32,))
    inputs, labels = x[rows], y[rows]
    made, kl = model(inputs)
    loss = (made - inputs).square().sum(1).mean() + min(1, max(0, step - 120) / 60) * kl
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
