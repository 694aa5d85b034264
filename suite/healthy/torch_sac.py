# expect: healthy
"""Soft actor-critic with twin critics, Polyak targets and a learned temperature."""

import copy
import os

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)


def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 48), nn.ReLU(), nn.Linear(48, n_out))


def env_step(state, action):
    after = (state + 0.3 * action).clamp(-1.5, 1.5)
    return after, -after.abs().sum(1, keepdim=True)


def act(state):
    mean, log_std = actor(state).chunk(2, 1)
    policy = Normal(mean, log_std.clamp(-5, 2).exp())
    raw = policy.rsample()
    logp = policy.log_prob(raw) - torch.log(1 - raw.tanh() ** 2 + 1e-6)
    return raw.tanh(), logp.sum(1, keepdim=True)


def min_q(nets, state, action):
    return torch.min(*(q(torch.cat([state, action], 1)) for q in nets))


actor, critics = mlp(2, 4), nn.ModuleList([mlp(4, 1), mlp(4, 1)])
targets, log_alpha = copy.deepcopy(critics), torch.tensor(-1.6, requires_grad=True)
opt_actor = torch.optim.Adam(actor.parameters(), lr=3e-3)
opt_critic = torch.optim.Adam(critics.parameters(), lr=1e-2)
opt_alpha = torch.optim.Adam([log_alpha], lr=3e-3)
replay, rewards = torch.zeros(300 * 16, 7), []
for step in range(300):
    if step % 10 == 0:
        state = 2 * torch.rand(16, 2) - 1
    with torch.no_grad():
        action = act(state)[0]
        after, reward = env_step(state, action)
        replay[16 * step : 16 * step + 16] = torch.cat([state, action, after, reward], 1)
        state, alpha = after, log_alpha.exp()
        rewards.append(reward.mean().item())
        s, a, s2, r = replay[torch.randint(16 * step + 16, (64,))].split(2, 1)
        a2, logp2 = act(s2)
        backup = r + 0.8 * (min_q(targets, s2, a2) - alpha * logp2)
    opt_critic.zero_grad()
    sum(F.mse_loss(q(torch.cat([s, a], 1)), backup) for q in critics).backward()
    opt_critic.step()
    fresh, logp = act(s)
    opt_actor.zero_grad()
    (alpha * logp - min_q(critics, s, fresh)).mean().backward()
    opt_actor.step()
    opt_alpha.zero_grad()
    (-log_alpha * (logp.detach() - 2).mean()).backward()
    opt_alpha.step()
    for slow, fast in zip(targets.parameters(), critics.parameters(), strict=True):
        slow.data.lerp_(fast.data, 0.05)
print(f"reward per step {np.mean(rewards[:20]):.2f} -> {np.mean(rewards[-20:]):.2f}")
