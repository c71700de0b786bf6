"""Train a small classifier of handwritten digits with PyTorch Lightning, on two NPUs or on two CPU processes.

python samples/lightning/train.py
tensorboard --logdir digits_run
"""

from __future__ import annotations

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from ge_builder.lightning import NPUAccelerator, NpuMixedPrecisionPlugin, NPUParallelStrategy

Batch = tuple[torch.Tensor, ...]


class Classifier(lightning.LightningModule):
    def __init__(self, hidden: int = 64, learning_rate: float = 0.01) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10))

    def training_step(self, batch: Batch) -> torch.Tensor:
        return self._score(batch, "train")

    def validation_step(self, batch: Batch) -> None:
        self._score(batch, "val")

    def test_step(self, batch: Batch) -> None:
        self._score(batch, "test")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.hparams["learning_rate"])

    def _score(self, batch: Batch, stage: str) -> torch.Tensor:
        images, labels = batch
        logits = self.layers(images)
        loss, accuracy = nn.functional.cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean()
        self.log_dict(
            {f"{stage}_loss": loss, f"{stage}_accuracy": accuracy}, on_step=False, on_epoch=True, sync_dist=True
        )
        return loss


def loaders() -> list[DataLoader[Batch]]:
    """For training, validation and the test. The 1,797 images of 8 by 8 pixels come with scikit-learn."""
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    parts = random_split(digits, [1317, 240, 240], torch.Generator().manual_seed(0))
    return [DataLoader(part, batch_size=32, shuffle=part is parts[0]) for part in parts]


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a classifier of handwritten digits.")
    parser.add_argument("--devices", default="2", help='a count, ids such as 0,1, or "auto"')
    parser.add_argument("--num-nodes", type=int, default=1)
    parser.add_argument("--amp-level", choices=["O0", "O1", "O2"], default="O1")
    parser.add_argument("--max-epochs", type=int, default=50)
    parser.add_argument("--output", default="digits_run", help="the folder for logs and checkpoints")
    parser.add_argument("--resume", metavar="CHECKPOINT")
    options = parser.parse_args()

    lightning.seed_everything(0, verbose=False)
    training, validation, test = loaders()
    checkpoints = ModelCheckpoint(f"{options.output}/checkpoints", monitor="val_loss", save_last=True)
    trainer = lightning.Trainer(
        accelerator=NPUAccelerator(),
        devices=options.devices,
        num_nodes=options.num_nodes,
        strategy=NPUParallelStrategy(),
        plugins=NpuMixedPrecisionPlugin(options.amp_level),
        max_epochs=options.max_epochs,
        callbacks=[EarlyStopping("val_loss", min_delta=0.005, patience=3), checkpoints],
        logger=TensorBoardLogger(options.output, "logs"),
        log_every_n_steps=1,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), training, validation, ckpt_path=options.resume)
    epochs = trainer.current_epoch
    (scores,) = trainer.test(dataloaders=test, ckpt_path="best", verbose=False)
    trainer.print(f"test accuracy {scores['test_accuracy']:.3f} after {epochs} epochs: {checkpoints.best_model_path}")


if __name__ == "__main__":
    main()
