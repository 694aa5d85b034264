# expect: healthy
"""Word-level LSTM language model with truncated BPTT and annealed plain SGD."""

import os

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

SEED = int(os.environ.get("SEED", 0))
np.random.seed(SEED)
torch.manual_seed(SEED)

VOCAB, BPTT = 30, 12
successors = (np.random.permutation(VOCAB)[:, None] + np.arange(3)) % VOCAB
words = [0]
for choice in np.random.choice(3, 8999, p=[0.7, 0.2, 0.1]):
    words.append(successors[words[-1], choice])
train_data = torch.tensor(words[:8000]).view(16, -1).t().contiguous()
val_data = torch.tensor(words[8000:]).view(10, -1).t().contiguous()


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.drop = nn.Embedding(VOCAB, 24), nn.Dropout(0.1)
        self.rnn, self.decoder = nn.LSTM(24, 32), nn.Linear(32, VOCAB)

    def forward(self, x, hidden):
        out, hidden = self.rnn(self.drop(self.encoder(x)), hidden)
        return F.log_softmax(self.decoder(self.drop(out)).flatten(0, 1), 1), hidden


def perplexity():
    model.eval()
    with torch.no_grad():
        return F.nll_loss(model(val_data[:-1], None)[0], val_data[1:].flatten()).exp().item()


model = LanguageModel()
opt = torch.optim.SGD(model.parameters(), lr=5.0)
first = best = perplexity()
for epoch in range(6):
    model.train()
    hidden = None
    for i in range(0, len(train_data) - 1, BPTT):
        target = train_data[i + 1 : i + 1 + BPTT]
        model.zero_grad()
        output, hidden = model(train_data[i : i + len(target)], hidden)
        hidden = tuple(h.detach() for h in hidden)
        F.nll_loss(output, target.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        opt.step()
    ppl = perplexity()
    print(f"| epoch {epoch} | valid ppl {ppl:.2f}")
    if ppl >= best:
        opt.param_groups[0]["lr"] /= 4
    best = min(best, ppl)
print(f"valid perplexity {first:.2f} -> {ppl:.2f}")
