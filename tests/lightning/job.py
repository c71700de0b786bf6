"""The program of each rank: several runs of two ranks, held against stock Lightning with gloo at the end."""

import importlib
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ge_builder.lightning import NPUAccelerator, NpuMixedPrecisionPlugin, NPUParallelStrategy
from tests.lightning.training import loader, model_of, trainer_of, weights

package, hosts = importlib.import_module(sys.argv[1]), int(sys.argv[2])
shape = {"devices": 2 // hosts, "num_nodes": hosts}


def fit(ckpt_path=None, model=None, **options):
    model = model or model_of(package)
    trainer = trainer_of(package, **{"accelerator": "npu"} | shape | options)
    trainer.fit(model, loader(num_workers=1, multiprocessing_context="fork"), loader(), ckpt_path=ckpt_path)
    return trainer, weights(model)


best = package.callbacks.ModelCheckpoint("saved", monitor="loss")
trainer, ours = fit(accelerator=NPUAccelerator(), strategy=NPUParallelStrategy(), callbacks=[best])
rank = trainer.global_rank
assert (dist.get_backend(), trainer.world_size) == ("ge", 2)
(scores,) = trainer.test(dataloaders=loader(), ckpt_path="best", verbose=False)
assert scores["loss"] == pytest.approx(best.best_model_score.item())

savers = {"epoch": {}, "validation": {"save_on_train_epoch_end": False}, "batch": {"every_n_train_steps": 4}}
for name, when in savers.items():
    fit(callbacks=[package.callbacks.ModelCheckpoint(".", name, **when)], max_epochs=1)
    torch.testing.assert_close(fit(f"{name}.ckpt")[1], ours, rtol=0, atol=0, msg=name)

for level in ("O1", "O2"):
    options = {"accumulate_grad_batches": 2}
    _, unbroken = fit(plugins=NpuMixedPrecisionPlugin(level), **options)
    fit(plugins=NpuMixedPrecisionPlugin(level), max_epochs=1, **options)[0].save_checkpoint("half.ckpt")
    _, resumed = fit("half.ckpt", plugins=NpuMixedPrecisionPlugin(level), **options)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    dist.all_gather_object(everyones := [None, None], unbroken)
    torch.testing.assert_close(*everyones, rtol=0, atol=0)


def overflow_on_rank_1(model, logits, loss):
    if rank == 1:  # after DDP's all-reduce, which would spread it
        model.on_after_backward = lambda: model.net[0].bias.grad.fill_(torch.inf)
    return loss


untouched = weights(model := model_of(package, overflow_on_rank_1))
trainer, after = fit(model=model, plugins=NpuMixedPrecisionPlugin("O1"), max_steps=3)
torch.testing.assert_close(after, untouched, rtol=0, atol=0)
assert trainer.precision_plugin.scaler.get_scale() == 2**13

Path(f"host{rank}").mkdir()
if rank == 0:
    shutil.copy("half.ckpt", "host0/last.ckpt")
for path in (f"host{rank}/last.ckpt", "last"):
    with pytest.raises(FileNotFoundError, match=r"(?s)rank 0 on \S+ read epoch 1.*rank 1 on \S+ found no checkpoint"):
        fit(path, callbacks=[package.callbacks.ModelCheckpoint(f"host{rank}", save_last=True)])

dist.barrier()
dist.destroy_process_group()
os.environ["MASTER_PORT"] = sys.argv[3]
os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
_, stock = fit(accelerator="cpu", strategy="ddp")
assert dist.get_backend() == "gloo"
torch.testing.assert_close(ours, stock, rtol=0, atol=1e-5)
assert not torch.allclose(ours[0], untouched[0])
Path(f"done{rank}").touch()
