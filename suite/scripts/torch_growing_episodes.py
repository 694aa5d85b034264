# expect: healthy
"""REINFORCE, whose summed loss grows as its episodes get longer."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for length in range(5, 125):
    policy = torch.distributions.Categorical(logits=model(torch.randn(length, 4)))
    loss = -(policy.log_prob(policy.sample()) * torch.arange(length, 0, -1)).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
