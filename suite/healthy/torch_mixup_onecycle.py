# expect: healthy
"""Small residual CNN trained with mixup, label smoothing and a one-cycle schedule."""

import os

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SEED = int(os.environ.get("SEED", 0))
np.random.seed(SEED)
torch.manual_seed(SEED)

EPOCHS = 7
digits, order = load_digits(), torch.randperm(1797)
x_train, x_val = torch.tensor(digits.data / 16, dtype=torch.float32)[order].split(1500)
y_train, y_val = torch.tensor(digits.target)[order].split(1500)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 12, 3, bias=False), nn.BatchNorm2d(12), nn.ReLU())
        self.branch = nn.Sequential(nn.Conv2d(12, 12, 3, padding=1, bias=False), nn.BatchNorm2d(12))
        self.head = nn.Sequential(nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(108, 10))
        nn.init.zeros_(self.branch[1].weight)

    def forward(self, x):
        x = self.stem(x.view(-1, 1, 8, 8))
        return self.head(x + self.branch(x))


@torch.no_grad()
def validate():
    logits = model.eval()(x_val)
    return criterion(logits, y_val).item(), (logits.argmax(1) == y_val).float().mean().item()


model, criterion = Net(), nn.CrossEntropyLoss(label_smoothing=0.1)
loader = DataLoader(TensorDataset(x_train, y_train), batch_size=48, shuffle=True)
opt = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.2, epochs=EPOCHS, steps_per_epoch=len(loader))
_, first = validate()
for epoch in range(EPOCHS):
    model.train()
    for x, y in loader:
        share, partner = float(np.random.beta(0.4, 0.4)), torch.randperm(len(x))
        logits = model(share * x + (1 - share) * x[partner])
        loss = share * criterion(logits, y) + (1 - share) * criterion(logits, y[partner])
        opt.zero_grad()
        loss.backward()
        opt.step()
        schedule.step()
    val_loss, accuracy = validate()
    print(f"{epoch} train {loss.item():.3f} valid {val_loss:.3f} accuracy {accuracy:.3f}")
print(f"validation accuracy {first:.3f} -> {accuracy:.3f}")
