# expect: healthy
"""Biased matrix factorisation of ratings with sparse embeddings and SparseAdam."""

import os

import torch
import torch.nn.functional as F
from torch import nn

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

USERS, ITEMS = 300, 200
truth = 3 + 0.5 * torch.randn(USERS, 4) @ torch.randn(4, ITEMS) + 0.3 * torch.randn(ITEMS)
observed = torch.randperm(USERS * ITEMS)[:22000]
users, items = observed // ITEMS, observed % ITEMS
ratings = truth[users, items] + 0.3 * torch.randn(len(observed))


class Factors(nn.Module):
    def __init__(self, mean):
        super().__init__()
        self.mean = mean
        self.user = nn.Embedding(USERS, 6, sparse=True)
        self.item = nn.Embedding(ITEMS, 6, sparse=True)
        self.item_bias = nn.Embedding(ITEMS, 1, sparse=True)
        for table in self.parameters():
            nn.init.normal_(table, std=0.1)

    def forward(self, u, i):
        return self.mean + (self.user(u) * self.item(i)).sum(1) + self.item_bias(i).squeeze(1)


@torch.no_grad()
def rmse():
    return F.mse_loss(model(users[20000:], items[20000:]), ratings[20000:]).sqrt().item()


model = Factors(ratings[:20000].mean().item())
opt = torch.optim.SparseAdam(list(model.parameters()), lr=0.02)
first = rmse()
for epoch in range(7):
    for rows in torch.randperm(20000).split(256):
        opt.zero_grad()
        F.mse_loss(model(users[rows], items[rows]), ratings[rows]).backward()
        opt.step()
    print(f"epoch {epoch}: test RMSE {rmse():.3f}")
print(f"test RMSE {first:.3f} -> {rmse():.3f}")
