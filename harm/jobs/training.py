"""What the PyTorch jobs share."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import torch
import torch._dynamo  # The first optimizer would import it, which is no part of any step.
from torch import Tensor, nn

from harm.jobs import print_digest


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers with ReLUs between them, from a fixed seed."""
    torch.manual_seed(0)
    pairs = pairwise(widths)
    return nn.Sequential(*[part for a, b in pairs for part in (nn.Linear(a, b), nn.ReLU())][:-1])


def train(
    model: nn.Module,
    steps: int,
    loss_of: Callable[[int], Tensor],
    optimizer: torch.optim.Optimizer | None = None,
    scaler: torch.amp.GradScaler | None = None,
) -> int:
    """Train, and print the weights' digest and the next random number."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 1e-3)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(steps):
        optimizer.zero_grad()
        scaler.scale(loss_of(step)).backward()
        scaler.step(optimizer)
        scaler.update()
    print_weights(model)
    return steps


def print_weights(model: nn.Module) -> None:
    """With its buffers, and the random state of its device."""
    tensors = [*model.parameters(), *model.buffers()]
    tensors.append(torch.rand(1, device=tensors[0].device))
    print_digest(tensor.detach().cpu().numpy() for tensor in tensors)
