# expect: healthy
"""Two-tower retrieval with in-batch negatives, Adagrad and recall at 10."""

import os

import torch
import torch.nn.functional as F
from torch import nn

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

USERS, ITEMS = 200, 150
affinity = 1.5 * torch.randn(USERS, 4) @ torch.randn(4, ITEMS)
users = torch.randint(USERS, (13000,))
items = torch.multinomial(affinity.softmax(1)[users], 1).squeeze(1)
log_frequency = ((torch.bincount(items[:12000], minlength=ITEMS) + 1) / 12000).log()


def tower(size):
    net = nn.Sequential(nn.Embedding(size, 16), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 12))
    nn.init.normal_(net[0].weight, std=0.1)
    return net


towers = nn.ModuleDict({"user": tower(USERS), "item": tower(ITEMS)})
opt = torch.optim.Adagrad(towers.parameters(), lr=0.05)


@torch.no_grad()
def recall():
    scores = towers["user"](users[12000:]) @ towers["item"](torch.arange(ITEMS)).T
    return (scores.topk(10).indices == items[12000:, None]).any(1).float().mean().item()


first = recall()
for epoch in range(5):
    running = 0.0
    for rows in torch.randperm(12000).view(-1, 120):
        u, i = users[rows], items[rows]
        logits = towers["user"](u) @ towers["item"](i).T - log_frequency[i]
        accidental = (i[:, None] == i).fill_diagonal_(False)
        loss = F.cross_entropy(logits.masked_fill(accidental, -1e4), torch.arange(len(u)))
        opt.zero_grad()
        loss.backward()
        opt.step()
        running += loss.item() / 100
    print(f"epoch {epoch} loss {running:.3f} recall@10 {recall():.3f}")
print(f"recall@10 {first:.3f} -> {recall():.3f}")
