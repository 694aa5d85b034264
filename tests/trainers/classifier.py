"""Small LightningModules, and a Trainer for them."""

import torch
from lightning import pytorch as pl
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy


def batches(count, spoiled=None):
    """Of 8 rows each. The batch numbered `spoiled` holds a NaN."""
    x = torch.randn(count * 8, 4, generator=torch.Generator().manual_seed(count))
    y = x[:, :3].argmax(1)
    if spoiled is not None:
        x[spoiled * 8 + 2, 1] = torch.nan
    return DataLoader(TensorDataset(x, y), batch_size=8)


class Steps:
    """It keeps its own account, as (global step, loss). Only validation calls the module itself."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 3))
        self.accuracy = MulticlassAccuracy(3)
        self.losses, self.validation_losses = [], []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.losses.append((self.global_step, loss.item()))
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        logits = self(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.log_dict({"val_loss": loss, "val_accuracy": self.accuracy})
        if not self.trainer.sanity_checking:
            self.validation_losses.append((self.global_step, loss.item()))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


class Classifier(Steps, pl.LightningModule):
    pass


def trainer(*callbacks, package=pl, **arguments):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    defaults = dict.fromkeys(quiet, False) | {"max_epochs": 2, "accelerator": "cpu"}
    return package.Trainer(callbacks=list(callbacks), **defaults | arguments)
