"""What the pages assume: a small PyTorch model, its training, and a recorded run."""

from pathlib import Path

import torch
from torch import nn

import smdebug_lite.pytorch as smd

LOSS = "CrossEntropyLoss_output_0"

RULE_FILE = """
from smdebug_lite.rules import Rule

class MyRule(Rule):
    def __init__(self, base_trial, limit=1e9):
        super().__init__(base_trial)
        self.limit = float(limit)

    def invoke_at_step(self, step):
        return step > self.limit
"""


class Net(nn.Module):
    def __init__(self, eps=1e-5):
        super().__init__()
        torch.manual_seed(0)
        self.fc1, self.norm = nn.Linear(4, 16), nn.LayerNorm(16, eps=eps)
        self.relu, self.fc = nn.ReLU(), nn.Linear(16, 3)

    def forward(self, x):
        return self.fc(self.relu(self.norm(self.fc1(x))))


class Job:
    """A model and its loss, trained on the same batches each time. It keeps its own account."""

    def __init__(self, model=None):
        self.model, self.criterion = Net() if model is None else model, nn.CrossEntropyLoss()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.generator = torch.Generator().manual_seed(0)
        self.losses = []

    def names(self):
        return {"model": self.model, "criterion": self.criterion}

    def register(self, hook):
        hook.register_module(self.model)
        hook.register_loss(self.criterion)
        return hook

    def loss(self, scale=1.0):
        x = torch.randn(16, 4, generator=self.generator)
        return self.criterion(self.model(x * scale), x[:, :3].argmax(1))

    def train(self, steps, scale=1.0):
        for _ in range(steps):
            self.optimizer.zero_grad()
            loss = self.loss(scale)
            loss.backward()
            self.optimizer.step()
            self.losses.append(loss.item())


def record(folder):
    """Global steps 0 to 500 train, and 501 to 520 evaluate. Every tenth is saved whole."""
    job = Job()
    steps = smd.SaveConfig(save_interval=10)
    with job.register(smd.Hook(folder, save_all=True, save_config=steps)) as hook:
        hook.set_mode(smd.modes.TRAIN)
        for _ in range(501):
            job.train(1)
            hook.save_scalar("loss", job.losses[-1])
            hook.save_scalar("lr", 0.1)
        hook.set_mode(smd.modes.EVAL)
        with torch.no_grad():
            for _ in range(20):
                job.loss()
    return job


def write_rule(name):
    Path(name).write_text(RULE_FILE)
