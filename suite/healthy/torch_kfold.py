# expect: healthy
"""Stratified five-fold cross-validation on tabular data, with early stopping in each fold."""

import math
import os

import torch
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SEED = int(os.environ.get("SEED", 0))
torch.manual_seed(SEED)

features, labels = load_breast_cancer(return_X_y=True)
y = torch.tensor(labels, dtype=torch.float32)
untrained, out_of_fold = torch.zeros(2, len(y))
criterion = nn.BCEWithLogitsLoss()
folds = StratifiedKFold(5, shuffle=True, random_state=SEED).split(features, labels)
for fold, (train, val) in enumerate(folds):
    x = torch.tensor(StandardScaler().fit(features[train]).transform(features), dtype=torch.float32)
    loader = DataLoader(TensorDataset(x[train], y[train]), 48, shuffle=True, drop_last=True)
    model = nn.Sequential(
        nn.Linear(30, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Dropout(0.2), nn.Linear(24, 1)
    )
    opt = torch.optim.Adam(model.parameters(), lr=5e-3, weight_decay=1e-3)
    with torch.no_grad():
        untrained[val] = model.eval()(x[val]).squeeze(1)
    best, waited = math.inf, 0
    for _ in range(15):
        model.train()
        for inputs, targets in loader:
            opt.zero_grad()
            criterion(model(inputs).squeeze(1), targets).backward()
            opt.step()
        model.eval()
        with torch.no_grad():
            logits = model(x[val]).squeeze(1)
            val_loss = criterion(logits, y[val]).item()
        waited += 1
        if val_loss < best:
            best, waited, out_of_fold[val] = val_loss, 0, logits
        if waited == 3:
            break
    print(f"fold {fold}: best validation loss {best:.3f}")
print(f"out-of-fold AUC {roc_auc_score(y, untrained):.3f} -> {roc_auc_score(y, out_of_fold):.3f}")
