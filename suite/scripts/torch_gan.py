# expect: healthy
"""A generator and a discriminator take turns."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)

generator = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 64), nn.Sigmoid())
critic = nn.Sequential(nn.Linear(64, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
for_generator = torch.optim.Adam(generator.parameters(), lr=2e-3, betas=(0.5, 0.999))
for_critic = torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.999))
for _ in range(150):
    real, fake = x[torch.randint(len(x), (32,))], generator(torch.randn(32, 8))
    for_critic.zero_grad()
    (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean().backward()
    for_critic.step()
    for_generator.zero_grad()
    F.softplus(-critic(fake)).mean().backward()
    for_generator.step()
