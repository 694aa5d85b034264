"""Small models and loops that the PyTorch tests share."""

import numpy as np
import torch
from torch import nn


class Mlp(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.first = nn.Linear(4, width)
        self.act = nn.Tanh()
        self.last = nn.Linear(width, 2)

    def forward(self, x):
        return self.last(self.act(self.first(x)))


def batch(k, device="cpu"):
    return torch.randn(5, 4, generator=torch.Generator().manual_seed(k)).to(device)


def train(call, optimizer, steps, before_update=lambda k: None, device="cpu"):
    """Run plain steps and return their losses."""
    losses = []
    for k in range(steps):
        optimizer.zero_grad()
        loss = call(batch(k, device)).square().mean()
        loss.backward()
        before_update(k)
        optimizer.step()
        losses.append(loss.item())
    return losses


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), lr=0.1, **options)


def state(model, label=None):
    """The model's parameters and gradients now, under the names that a hook gives them."""
    label = label or type(model).__name__
    values = {}
    for name, parameter in model.named_parameters():
        values[f"{label}_{name}"] = parameter.detach().cpu().clone().numpy()
        if parameter.grad is not None:
            values[f"gradient/{label}_{name}"] = parameter.grad.to_dense().cpu().clone().numpy()
    return values


def states_without_hook(model, steps, device="cpu"):
    """What `state` gives just before each update of a plain SGD run."""
    states = []
    train(model, sgd(model), steps, lambda k: states.append(state(model)), device)
    return states


def assert_saved(trial, step, expected):
    assert expected
    for name, value in expected.items():
        value = value.detach().numpy() if isinstance(value, torch.Tensor) else value
        np.testing.assert_array_equal(trial.tensor(name).value(step), value, name, strict=True)
