# expect: healthy
"""Causal attention, with a mask of minus infinity."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x = (torch.randint(20, (500, 1)) + torch.arange(9)) % 20
x, y = x[:, :-1], x[:, 1:]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(20, 16), nn.LayerNorm(16)
        self.query, self.key, self.value = (nn.Linear(16, 16) for _ in range(3))
        self.softmax, self.head = nn.Softmax(-1), nn.Linear(16, 20)

    def forward(self, x):
        x = self.embed(x)
        scores = self.query(x) @ self.key(x).mT / 4
        scores = scores.masked_fill(torch.ones(8, 8).triu(1).bool(), float("-inf"))
        return self.head(self.norm(x + self.softmax(scores) @ self.value(x)))


model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

for _step in range(120):
    rows = torch.randint(len(x), (16,))
    inputs, labels = x[rows], y[rows]
    loss = F.cross_entropy(model(inputs).mT, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
