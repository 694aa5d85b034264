# expect: NoGradient where=encoder.2
"""An autoencoder picks its code by argmax, which has no gradient."""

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
        self.encoder = nn.Sequential(nn.Linear(64, 32), nn.ELU(), nn.Linear(32, 12))
        self.codes, self.decoder = nn.Embedding(12, 16), nn.Linear(16, 64)

    def forward(self, x):
        return self.decoder(self.codes(self.encoder(x).argmax(1)))


model = Net()
optimizer = torch.optim.RMSprop(model.parameters(), lr=3e-3)

for _step in range(120):
    rows = torch.randint(len(x), (32,))
    inputs, labels = x[rows], y[rows]
    loss = F.mse_loss(model(inputs), inputs)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
