# expect: healthy
"""DQN with a replay buffer, epsilon-greedy play and a target network, in a grid world."""

import copy
import os
import random
from collections import deque

import torch
import torch.nn.functional as F
from torch import nn

SEED = int(os.environ.get("SEED", 0))
random.seed(SEED)
torch.manual_seed(SEED)

MOVES, GOAL = [(0, 1), (0, -1), (1, 0), (-1, 0)], (3, 3)
STARTS = [(r, c) for r in range(5) for c in range(5) if (r, c) != GOAL]


def env_step(cell, action):
    cell = tuple(min(4, max(0, x + d)) for x, d in zip(cell, MOVES[action], strict=True))
    return cell, 1.0 if cell == GOAL else -0.05, cell == GOAL


@torch.no_grad()
def greedy(cell):
    return q_net(torch.tensor(cell) - 2.0).argmax().item()


def success_rate():
    cells = STARTS
    for _ in range(10):
        cells = [c if c == GOAL else env_step(c, greedy(c))[0] for c in cells]
    return cells.count(GOAL) / len(cells)


q_net = nn.Sequential(nn.Linear(2, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 4))
target_net = copy.deepcopy(q_net).eval()
opt = torch.optim.AdamW(q_net.parameters(), lr=2e-3, amsgrad=True)
memory, cell, age, first = deque(maxlen=2000), random.choice(STARTS), 0, success_rate()
for step in range(1500):
    action = random.randrange(4) if random.random() < max(0.1, 1 - step / 1200) else greedy(cell)
    after, reward, done = env_step(cell, action)
    memory.append((cell, action, reward, after, done))
    cell, age = (random.choice(STARTS), 0) if done or age == 15 else (after, age + 1)
    if step < 200 or step % 2:
        continue
    s, a, r, s2, end = map(torch.tensor, zip(*random.sample(memory, 48), strict=True))
    with torch.no_grad():
        target = r + 0.9 * target_net(s2 - 2.0).max(1).values * ~end
    loss = F.smooth_l1_loss(q_net(s - 2.0).gather(1, a[:, None]).squeeze(1), target)
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_value_(q_net.parameters(), 100)
    opt.step()
    if step % 80 == 0:
        target_net.load_state_dict(q_net.state_dict())
print(f"greedy success rate {first:.2f} -> {success_rate():.2f}")
