# expect: healthy
"""Q-learning on a ring, with a target network. Its loss grows with its values."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 2))
slow = copy.deepcopy(model)

optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

for step in range(300):
    states, actions = torch.randint(12, (32,)), torch.randint(2, (32,))
    after = (states + 2 * actions - 1) % 12
    with torch.no_grad():
        wanted = (after == 0) + 0.95 * slow(torch.eye(12)[after]).max(1).values
    loss = F.mse_loss(model(torch.eye(12)[states]).gather(1, actions[:, None])[:, 0], wanted)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 30 == 29:
        slow.load_state_dict(model.state_dict())
