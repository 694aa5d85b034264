# expect: healthy
"""GPT-style language model with accumulation, cosine decay and train and val loss estimates."""

import math
import os

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

SEED = int(os.environ.get("SEED", 0))
np.random.seed(SEED)
torch.manual_seed(SEED)

VOCAB, BLOCK, WIDTH, STEPS, ACCUM = 24, 12, 32, 150, 2
successor, tokens = np.random.permutation(VOCAB), [0]
for jump in np.random.randint(3, size=20000):
    tokens.append((successor[tokens[-1]] + jump) % VOCAB)
data = {"train": torch.tensor(tokens[:18000]), "val": torch.tensor(tokens[18000:])}


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCAB, WIDTH), nn.Embedding(BLOCK, WIDTH)
        self.block = nn.TransformerEncoderLayer(
            WIDTH, 2, 64, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.ln_f, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.wte.weight
        nn.init.normal_(self.wte.weight, std=0.02)
        nn.init.normal_(self.wpe.weight, std=0.02)

    def forward(self, x, y):
        mask = nn.Transformer.generate_square_subsequent_mask(BLOCK)
        h = self.block(self.wte(x) + self.wpe(torch.arange(BLOCK)), mask, is_causal=True)
        return F.cross_entropy(self.head(self.ln_f(h)).flatten(0, 1), y.flatten())


def get_batch(split):
    at = torch.randint(len(data[split]) - BLOCK, (8, 1)) + torch.arange(BLOCK)
    return data[split][at], data[split][at + 1]


@torch.no_grad()
def estimate_loss():
    model.eval()
    out = {s: np.mean([model(*get_batch(s)).item() for _ in range(5)]) for s in data}
    model.train()
    return out


model = GPT()
decay, rest = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
opt = torch.optim.AdamW([{"params": decay}, {"params": rest, "weight_decay": 0}], betas=(0.9, 0.95))
first = estimate_loss()
for step in range(1, STEPS + 1):
    for group in opt.param_groups:
        group["lr"] = 6e-3 * min(step / 10, 0.55 + 0.45 * math.cos(math.pi * step / STEPS))
    for _ in range(ACCUM):
        (model(*get_batch("train")) / ACCUM).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    opt.zero_grad(set_to_none=True)
    if step % 25 == 0:
        last = estimate_loss()
        print(f"step {step}: train {last['train']:.3f}, val {last['val']:.3f}")
print(f"val loss {first['val']:.3f} -> {last['val']:.3f}")
