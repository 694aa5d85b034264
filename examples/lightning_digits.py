"""Train a classifier on scikit-learn's digits with Lightning, under the flight recorder.

python examples/lightning_digits.py [--epochs 5] [--out FOLDER]
python examples/lightning_digits.py --spoil    # One pixel is NaN: it is found, and training stops.
"""

from __future__ import annotations

import argparse

import torch
from lightning.pytorch import LightningModule, Trainer
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from smdebug_lite.trainers.lightning import WatchCallback
from smdebug_lite.trials import create_trial


class Digits(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor], index: int) -> None:
        images, labels = batch
        logits = self.net(images)
        self.log("val_loss", nn.functional.cross_entropy(logits, labels))
        self.log("val_accuracy", (logits.argmax(1) == labels).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.003)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on digits under the flight recorder.")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--spoil", action="store_true", help="put a NaN into one image")
    parser.add_argument("--out", help="the run's folder; by default a fresh one in smdebug_runs")
    options = parser.parse_args()

    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    if options.spoil:
        images[700, 20] = torch.nan
    training = DataLoader(TensorDataset(images[:1500], labels[:1500]), batch_size=30, shuffle=True)
    validation = DataLoader(TensorDataset(images[1500:], labels[1500:]), batch_size=99)

    callback = WatchCallback(options.out, stop_on="NonFiniteOrigin")
    trainer = Trainer(
        max_epochs=options.epochs, callbacks=[callback], logger=False, enable_checkpointing=False
    )
    trainer.fit(Digits(), training, validation)

    trial = create_trial(callback.hook.out_dir)
    accuracy = trial.tensor("scalar/val_accuracy").history()[-1].value.item()
    print(f"Accuracy {accuracy:.1%} after {len(trial.vitals())} steps.")


if __name__ == "__main__":
    main()
