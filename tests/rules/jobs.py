"""Small real jobs for the rules to judge. By default each is healthy."""

import torch
from torch import nn

from smdebug_lite import SaveConfig, modes
from smdebug_lite.pytorch import Hook
from smdebug_lite.rules import check


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.relu = nn.Linear(8, 16), nn.ReLU()
        self.second, self.second_relu = nn.Linear(16, 16), nn.ReLU()
        self.third, self.tanh = nn.Linear(16, 16), nn.Tanh()
        self.last = nn.Linear(16, 2)
        for layer in (self.first, self.second):
            nn.init.kaiming_normal_(layer.weight)

    def forward(self, x):
        hidden = self.second_relu(self.second(self.relu(self.first(x))))
        return self.last(self.tanh(self.third(hidden)))


def data(seed, size=64):
    x = torch.randn(size, 8, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, 0] > 0).long()


def train(folder, steps=12, fault=None, at=0, batch=lambda k: data(0), validate=None, **options):
    """Record a run. `fault(model, optimizer)` strikes just before training step `at`.

    `validate` is (every so many steps, the batches). Returns the folder.
    """
    torch.manual_seed(options.pop("seed", 0))
    model, loss_of = Net(), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=options.pop("lr", 0.1))
    options = {"save_all": True, "save_config": SaveConfig(save_interval=1), **options}
    with Hook(folder, strict=True, **options) as hook:
        hook.register_module(model)
        hook.register_loss(loss_of)
        for k in range(steps):
            if fault and k == at:
                with torch.no_grad():
                    fault(model, optimizer)
            hook.set_mode(modes.TRAIN)
            x, y = batch(k)
            optimizer.zero_grad()
            output = model(x)
            loss_of(output, y).backward()
            hook.save_tensor("labels", y)
            hook.save_tensor("predictions", output)
            optimizer.step()
            if validate and (k + 1) % validate[0] == 0:
                hook.set_mode(modes.EVAL)
                with torch.no_grad():
                    for x, y in validate[1]:
                        loss_of(model(x), y)
    return folder


def record(folder, steps, **options):
    """A run of the given values: one dict of tensors per step."""
    options = {"save_config": SaveConfig(save_interval=1), **options}
    with Hook(folder, strict=True, **options) as hook:
        for tensors in steps:
            hook.mark_step()
            for name, value in tensors.items():
                collection = "gradients" if name.startswith("gradient") else "default"
                hook.save_tensor(name, value, collection)
    return folder


def one(run, rule, **options):
    """The finding of one rule."""
    (finding,) = check(run, rule, **options)
    return finding


def fired(run, rule, step, where, **options):
    """Check that a rule fires here, with numbers and advice, and return its evidence."""
    finding = one(run, rule, **options)
    assert (finding.status, finding.step, finding.where) == ("IssuesFound", step, where), finding
    assert finding.advice and finding.evidence and finding.worker
    assert any(character.isdigit() for character in finding.message) or "nan" in finding.message
    return finding.evidence


def passed(run, rule, **options):
    finding = one(run, rule, **options)
    assert finding.status == "NoIssuesFound", finding
    return finding


def lacked(run, rule, setting, **options):
    finding = one(run, rule, **options)
    assert finding.status == "NotEnoughData" and setting in finding.advice, finding
    return finding
