# expect: healthy
"""Physics-informed network for a Poisson problem: Adam first, then L-BFGS with a closure."""

import math
import os

import torch
from torch import nn

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

torch.set_default_dtype(torch.float64)
net = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 1))
interior, boundary = torch.linspace(-1, 1, 64)[:, None], torch.tensor([[-1.0], [1.0]])


def closure():
    net.zero_grad()
    x = interior.clone().requires_grad_()
    (du,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    (ddu,) = torch.autograd.grad(du.sum(), x, create_graph=True)
    residual = ddu + math.pi**2 * torch.sin(math.pi * x)
    loss = residual.square().mean() + 10 * net(boundary).square().mean()
    loss.backward()
    return loss


@torch.no_grad()
def relative_error():
    x = torch.linspace(-1, 1, 201)[:, None]
    exact = torch.sin(math.pi * x)
    return ((net(x) - exact).norm() / exact.norm()).item()


first = relative_error()
adam = torch.optim.Adam(net.parameters(), lr=3e-3)
for _ in range(120):
    closure()
    adam.step()
lbfgs = torch.optim.LBFGS(
    net.parameters(), max_iter=4, max_eval=25, history_size=15, line_search_fn="strong_wolfe"
)
for step in range(60):
    loss = lbfgs.step(closure)
    if step % 15 == 0:
        print(f"L-BFGS step {step}: loss {loss.item():.3e}")
print(f"relative L2 error {first:.2e} -> {relative_error():.2e}")
