# expect: healthy
"""A2C with five-step returns, an entropy bonus and RMSprop, catching falling balls."""

import os

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

ENVS = 16


def new_games():
    """Each row holds the ball's column, the paddle's column and the ball's height."""
    return torch.cat([torch.randint(-3, 4, (ENVS, 2)), torch.randint(5, 9, (ENVS, 1))], 1)


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 48), nn.ReLU())
        self.policy, self.value = nn.Linear(48, 3), nn.Linear(48, 1)

    def forward(self, state):
        h = self.body(state / 3)
        return Categorical(logits=self.policy(h)), self.value(h).squeeze(1)


model, state, outcomes = ActorCritic(), new_games(), []
opt = torch.optim.RMSprop(model.parameters(), lr=7e-3, alpha=0.99, eps=1e-5)
for _ in range(300):
    steps = []
    for _ in range(5):
        policy, value = model(state)
        action = policy.sample()
        ball, paddle, height = state.unbind(1)
        paddle, done = (paddle + action - 1).clamp(-3, 3), height == 1
        reward = done * torch.where(ball == paddle, 1.0, -1.0)
        outcomes += (reward[done] > 0).tolist()
        state = torch.where(done[:, None], new_games(), torch.stack([ball, paddle, height - 1], 1))
        steps.append((policy.log_prob(action), policy.entropy(), value, reward, done))
    target, loss = model(state)[1].detach(), 0
    for logp, entropy, value, reward, done in reversed(steps):
        target = reward + 0.95 * target * ~done
        advantage = target - value
        loss += (-logp * advantage.detach() + 0.5 * advantage**2 - 0.01 * entropy).mean() / 5
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    opt.step()
print(f"catch rate {np.mean(outcomes[:200]):.2f} -> {np.mean(outcomes[-200:]):.2f}")
