"""A training script with a fault: its learning rate is so high that the ReLUs die.

launch_with_rules.py runs it. It takes its hook from the config that `launch` writes.
"""

import torch
from torch import nn

import smdebug_lite.pytorch as smd


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("hidden", nn.Linear(20, 64))
    model.add_module("relu", nn.ReLU())
    model.add_module("out", nn.Linear(64, 2))
    criterion = nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=1.0)

    if hook := smd.get_hook(create_if_not_exists=True):
        hook.register_module(model)
        hook.register_loss(criterion)

    for _ in range(100_000):
        x = torch.rand(256, 20)
        optimizer.zero_grad()
        criterion(model(x), (x[:, 0] > 0.5).long()).backward()
        optimizer.step()


if __name__ == "__main__":
    main()
