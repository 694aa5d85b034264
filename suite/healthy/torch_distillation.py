# expect: healthy
"""Knowledge distillation: train a teacher, then a small student on its softened outputs."""

import os

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

TEMPERATURE = 4.0
digits, order = load_digits(), torch.randperm(1797)
x_train, x_val = torch.tensor(digits.data / 16, dtype=torch.float32)[order].split(1500)
y_train, y_val = torch.tensor(digits.target)[order].split(1500)
loader = DataLoader(TensorDataset(x_train, y_train), batch_size=64, shuffle=True)
teacher = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
student = nn.Sequential(nn.Linear(64, 20), nn.ReLU(), nn.Linear(20, 10))


def accuracy(net):
    net.eval()
    with torch.no_grad():
        return (net(x_val).argmax(1) == y_val).float().mean().item()


opt = torch.optim.Adam(teacher.parameters(), lr=5e-3)
for _ in range(8):
    for x, y in loader:
        opt.zero_grad()
        F.cross_entropy(teacher(x), y).backward()
        opt.step()
print(f"teacher accuracy {accuracy(teacher):.3f}")

first = accuracy(student)
opt = torch.optim.SGD(student.parameters(), lr=0.03, momentum=0.9)
student.train()
for _ in range(12):
    for x, y in loader:
        with torch.no_grad():
            soft = F.softmax(teacher(x) / TEMPERATURE, 1)
        logits = student(x)
        kl = F.kl_div(F.log_softmax(logits / TEMPERATURE, 1), soft, reduction="batchmean")
        loss = 0.7 * TEMPERATURE**2 * kl + 0.3 * F.cross_entropy(logits, y)
        opt.zero_grad()
        loss.backward()
        opt.step()
print(f"student accuracy {first:.3f} -> {accuracy(student):.3f}")
