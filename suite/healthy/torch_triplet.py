# expect: healthy
"""Metric learning with a triplet margin loss, a step schedule and precision at 1."""

import os
import random

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset

SEED = int(os.environ.get("SEED", 0))
random.seed(SEED)
torch.manual_seed(SEED)

digits, order = load_digits(), torch.randperm(1797)
x_train, x_val = torch.tensor(digits.data / 16, dtype=torch.float32)[order].split(1500)
y_train, y_val = torch.tensor(digits.target)[order].split(1500)
by_class = [torch.where(y_train == digit)[0].tolist() for digit in range(10)]


class Triplets(Dataset):
    def __len__(self):
        return len(x_train)

    def __getitem__(self, index):
        label = y_train[index].item()
        other = (label + random.randint(1, 9)) % 10
        positive, negative = random.choice(by_class[label]), random.choice(by_class[other])
        return x_train[index], x_train[positive], x_train[negative]


@torch.no_grad()
def precision_at_1():
    nearest = (F.normalize(net(x_val)) @ F.normalize(net(x_train)).T).argmax(1)
    return (y_train[nearest] == y_val).float().mean().item()


net = nn.Sequential(nn.Linear(64, 64), nn.PReLU(), nn.Linear(64, 8))
criterion = nn.TripletMarginLoss(margin=0.3)
opt = torch.optim.Adam(net.parameters(), lr=3e-3)
schedule = torch.optim.lr_scheduler.StepLR(opt, step_size=4, gamma=0.3)
first = precision_at_1()
for epoch in range(10):
    losses = []
    for triplet in DataLoader(Triplets(), batch_size=32, shuffle=True):
        opt.zero_grad()
        loss = criterion(*(F.normalize(net(x)) for x in triplet))
        loss.backward()
        opt.step()
        losses.append(loss.item())
    schedule.step()
    print(f"epoch {epoch}: loss {np.mean(losses):.4f}")
print(f"precision@1 {first:.3f} -> {precision_at_1():.3f}")
