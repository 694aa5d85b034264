# expect: healthy
"""PPO on a bandit with contexts. Its loss stays near zero."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 4))

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for _ in range(40):
    states = torch.randn(64, 4)
    with torch.no_grad():
        before = torch.distributions.Categorical(logits=model(states))
        actions = before.sample()
    rewards = states.gather(1, actions[:, None])[:, 0]
    advantages = (rewards - rewards.mean()) / rewards.std()
    for _ in range(5):
        policy = torch.distributions.Categorical(logits=model(states))
        ratios = (policy.log_prob(actions) - before.log_prob(actions)).exp()
        loss = -torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
