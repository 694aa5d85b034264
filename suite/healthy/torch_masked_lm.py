# expect: healthy
"""BERT-style masked language model with a masking collator and linear warmup and decay."""

import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

VOCAB, MASK, LENGTH, EPOCHS = 32, 32, 10, 3
# Each sentence draws its words from one of eight topics.
corpus = 4 * torch.randint(8, (2200, 1)) + torch.randint(4, (2200, LENGTH))


def collate(rows):
    ids = torch.stack(list(rows))
    chosen, roll = torch.rand(ids.shape) < 0.15, torch.rand(ids.shape)
    labels = ids.masked_fill(~chosen, -100)
    ids = ids.masked_fill(chosen & (roll < 0.8), MASK)
    return torch.where(chosen & (roll > 0.9), torch.randint_like(ids, VOCAB), ids), labels


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(VOCAB + 1, 32), nn.LayerNorm(32)
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, 32))
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True)
        self.head = nn.Linear(32, VOCAB)

    def forward(self, ids, labels):
        logits = self.head(self.layer(self.norm(self.words(ids) + self.positions)))
        return {"loss": F.cross_entropy(logits.view(-1, VOCAB), labels.view(-1)), "logits": logits}


loader = DataLoader(corpus[:1920], batch_size=32, shuffle=True, collate_fn=collate)
held_out, total = collate(corpus[1920:]), EPOCHS * len(loader)
model = Bert().eval()
opt = torch.optim.AdamW(model.parameters(), lr=5e-3, weight_decay=0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda s: min(s / 18, (total - s) / (total - 18)))
with torch.no_grad():
    first = model(*held_out)["loss"].item()
for epoch in range(EPOCHS):
    model.train()
    for batch in loader:
        model(*batch)["loss"].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        schedule.step()
        model.zero_grad()
    model.eval()
    with torch.no_grad():
        eval_loss = model(*held_out)["loss"].item()
    print({"epoch": epoch + 1, "eval_loss": round(eval_loss, 3)})
print(f"masked loss {first:.3f} -> {eval_loss:.3f}")
