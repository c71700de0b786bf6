"""A model, data and a quiet Trainer for either of Lightning's packages."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 3))


def loader(rows=32, **options):
    generator = torch.Generator().manual_seed(1)
    x, y = torch.randn(rows, 5, generator=generator), torch.randint(3, (rows,), generator=generator)
    return DataLoader(TensorDataset(x, y), 4, **options)


def model_of(package, watch=lambda model, logits, loss: loss):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch):
            logits = self.net(batch[0])
            return watch(self, logits, nn.functional.cross_entropy(logits, batch[1]))

        def validation_step(self, batch):
            self.log("loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

        test_step = validation_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    return Model()


def trainer_of(package, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return package.Trainer(**{"max_epochs": 2, "enable_checkpointing": "callbacks" in options} | quiet | options)


def weights(model):
    return [weight.detach().clone() for weight in model.parameters()]
