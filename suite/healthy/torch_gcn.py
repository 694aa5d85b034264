# expect: healthy
"""Full-batch semi-supervised node classification with a two-layer GCN."""

import os

import torch
import torch.nn.functional as F
from torch import nn

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

N = 400
labels = torch.randint(4, (N,))
features = 0.6 * torch.randn(4, 16)[labels] + 1.5 * torch.randn(N, 16)
edges = (torch.rand(N, N) < torch.where(labels[:, None] == labels, 0.05, 0.006)).triu(1)
adjacency = (edges | edges.T).float() + torch.eye(N)
scale = adjacency.sum(1).rsqrt()
adjacency = (scale[:, None] * adjacency * scale).to_sparse()
train_idx, val_idx = torch.randperm(N).split([160, 240])


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.gc1, self.gc2 = nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, x, adj):
        x = F.dropout(F.relu(torch.sparse.mm(adj, self.gc1(x))), 0.5, self.training)
        return F.log_softmax(torch.sparse.mm(adj, self.gc2(x)), dim=1)


def evaluate():
    model.eval()
    out = model(features, adjacency)[val_idx]
    accuracy = (out.argmax(1) == labels[val_idx]).float().mean()
    return F.nll_loss(out, labels[val_idx]).item(), accuracy.item()


model = GCN()
opt = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-3)
_, first = evaluate()
for epoch in range(200):
    model.train()
    opt.zero_grad()
    loss = F.nll_loss(model(features, adjacency)[train_idx], labels[train_idx])
    loss.backward()
    opt.step()
    val_loss, accuracy = evaluate()
    if epoch % 40 == 0:
        print(f"epoch {epoch:03d} train {loss.item():.3f} val {val_loss:.3f}")
print(f"validation accuracy {first:.3f} -> {accuracy:.3f}")
