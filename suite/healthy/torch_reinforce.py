# expect: healthy
"""REINFORCE with one update for each episode and a running baseline, following a target."""

import os
import random

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

SEED = int(os.environ.get("SEED", 0))
random.seed(SEED)
torch.manual_seed(SEED)

HORIZON = 10
policy = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2), nn.Softmax(dim=-1))
opt = torch.optim.Adam(policy.parameters(), lr=1e-2)
baseline, scores = torch.zeros(HORIZON), []
for episode in range(240):
    position, goal = random.uniform(-1, 1), random.uniform(-1, 1)
    log_probs, rewards = [], []
    for _ in range(HORIZON):
        choices = Categorical(policy(torch.tensor([position, goal])))
        action = choices.sample()
        log_probs.append(choices.log_prob(action))
        position += 0.25 if action.item() else -0.25
        goal += random.gauss(0, 0.1)
        rewards.append(float(abs(position - goal) < 0.35))
    returns, future = [], 0.0
    for reward in reversed(rewards):
        future = reward + 0.9 * future
        returns.insert(0, future)
    returns = torch.tensor(returns)
    loss = -(torch.stack(log_probs) * (returns - baseline)).sum()
    baseline = 0.9 * baseline + 0.1 * returns
    opt.zero_grad()
    loss.backward()
    opt.step()
    scores.append(sum(rewards))
    if episode % 60 == 59:
        print(f"episode {episode + 1}: average reward {np.mean(scores[-30:]):.2f}")
print(f"episode reward {np.mean(scores[:20]):.2f} -> {np.mean(scores[-20:]):.2f}")
