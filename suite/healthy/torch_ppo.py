# expect: healthy
"""PPO with GAE, a clipped objective and an annealed rate, steering points to the origin."""

import math
import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

ENVS, HORIZON, ITERATIONS = 32, 12, 25


def mlp(n_out, gain):
    net = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, n_out))
    nn.init.orthogonal_(net[0].weight, math.sqrt(2))
    nn.init.orthogonal_(net[2].weight, gain)
    return net


agent = nn.ModuleDict({"actor": mlp(2, 0.01), "critic": mlp(1, 1.0)})
agent.log_std = nn.Parameter(torch.zeros(2))
opt = torch.optim.Adam(agent.parameters(), eps=1e-5)
returns = []
for iteration in range(ITERATIONS):
    opt.param_groups[0]["lr"] = 5e-3 * (1 - iteration / ITERATIONS)
    position, rollout = 2 * torch.rand(ENVS, 2) - 1, []
    with torch.no_grad():
        for t in range(HORIZON):
            obs = F.pad(position, (0, 1), value=t / HORIZON)
            policy = Normal(agent.actor(obs), agent.log_std.exp())
            action = policy.sample()
            position = position + 0.2 * action.clamp(-1, 1)
            rollout.append((obs, action, policy.log_prob(action).sum(1), -position.norm(dim=1)))
        obs, actions, old_logp, rewards = map(torch.stack, zip(*rollout, strict=True))
        values = F.pad(agent.critic(obs).squeeze(-1), (0, 0, 0, 1))
        gae = torch.zeros_like(values)
        for t in reversed(range(HORIZON)):
            gae[t] = rewards[t] + 0.95 * values[t + 1] - values[t] + 0.95 * 0.9 * gae[t + 1]
    returns.append(rewards.sum(0).mean().item())
    batch = [x[:HORIZON].flatten(0, 1) for x in (obs, actions, old_logp, gae, gae + values)]
    for _ in range(4):
        for rows in torch.randperm(ENVS * HORIZON).chunk(4):
            o, a, old, advantage, target = (x[rows] for x in batch)
            policy = Normal(agent.actor(o), agent.log_std.exp())
            ratio = (policy.log_prob(a).sum(1) - old).exp()
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            pg_loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            opt.zero_grad()
            (pg_loss + 0.5 * F.mse_loss(agent.critic(o).squeeze(1), target)).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            opt.step()
print(f"episode return {returns[0]:.2f} -> {returns[-1]:.2f}")
