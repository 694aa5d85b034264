# expect: healthy
"""GRU encoder and decoder with attention and teacher forcing, reversing padded sequences."""

import math
import os
import random

import torch
import torch.nn.functional as F
from torch import nn

SEED = int(os.environ.get("SEED", 0))
random.seed(SEED)
torch.manual_seed(SEED)

PAD, SOS, VOCAB, LENGTH = 0, 1, 10, 5


def make_pairs(n):
    src, tgt = torch.zeros(2, n, LENGTH, dtype=torch.long)
    for i in range(n):
        seq = torch.randint(2, VOCAB, (random.randint(3, LENGTH),))
        src[i, : len(seq)], tgt[i, : len(seq)] = seq, seq.flip(0)
    return src, tgt


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(VOCAB, 16), nn.GRU(16, 32, batch_first=True)
        self.out = nn.Linear(64, VOCAB)

    def forward(self, previous, state, memory, padding):
        h, state = self.gru(self.embed(previous), state)
        attention = (h @ memory.mT).masked_fill(padding[:, None], -math.inf).softmax(-1)
        return self.out(torch.cat([h, attention @ memory], -1)), state


encoder = nn.Sequential(nn.Embedding(VOCAB, 16, PAD), nn.GRU(16, 32, batch_first=True))
decoder = Decoder()
optimizers = [torch.optim.Adam(m.parameters(), lr=8e-3) for m in (encoder, decoder)]
criterion = nn.CrossEntropyLoss(ignore_index=PAD, label_smoothing=0.1)
test_src, test_tgt = make_pairs(200)


@torch.no_grad()
def greedy_accuracy():
    memory, state = encoder(test_src)
    words = [torch.full((len(test_src), 1), SOS)]
    for _ in range(LENGTH):
        logits, state = decoder(words[-1], state, memory, test_src == PAD)
        words.append(logits.argmax(-1))
    return (torch.cat(words[1:], 1) == test_tgt)[test_tgt != PAD].float().mean().item()


first = greedy_accuracy()
for _ in range(170):
    src, tgt = make_pairs(32)
    memory, state = encoder(src)
    logits, _ = decoder(F.pad(tgt[:, :-1], (1, 0), value=SOS), state, memory, src == PAD)
    criterion(logits.transpose(1, 2), tgt).backward()
    for opt in optimizers:
        opt.step()
        opt.zero_grad()
print(f"greedy token accuracy {first:.3f} -> {greedy_accuracy():.3f}")
