"""The accelerator."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

import torch

from ge_builder.error import BackendError
from ge_builder.executor.choice import VARIABLE, chips
from ge_builder.lightning._devices import Devices, npu, torch_device
from ge_builder.lightning._packages import PACKAGES, accept_as, calling_connector, package_of
from ge_builder.lightning._precision import NpuMixedPrecisionPlugin

_Accelerator: Any = PACKAGES[0].accelerators.Accelerator


class NPUAccelerator(_Accelerator):  # type: ignore[misc]
    """Ascend NPUs, through `torch_npu`. On a machine with none, each device is a process on the CPU."""

    @staticmethod
    def name() -> str:
        return "npu"

    @classmethod
    def register_accelerators(cls, accelerator_registry: Any) -> None:
        accelerator_registry.register(cls.name(), cls, description="Ascend NPUs", override=True)

    @staticmethod
    def is_available() -> bool:
        """Always, since the CPU stands in for missing NPUs."""
        return True

    @staticmethod
    def auto_device_count() -> int:
        return Devices().automatic_count()

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        """The logical ids that `devices` means, checked against the rank table and the visible devices."""
        connector = calling_connector()
        if (index := getattr(connector and connector._strategy_flag, "device_index", None)) is not None:
            Devices().check(index, f"device_index={index}")
            ids = [index]
        else:
            ids = Devices().choose(devices)
        if connector is not None:
            _choose_strategy(connector, ids)
            _choose_precision(connector)
        return ids

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch_device(device) for device in devices]

    def setup_device(self, device: torch.device) -> None:
        if module := npu():
            if device.type != "npu":
                raise BackendError(
                    f"the strategy would train on {device}, though this machine has an NPU; "
                    "pass strategy=SingleNPUStrategy() or strategy=NPUParallelStrategy()"
                )
            module.set_device(device)

    def setup(self, trainer: Any) -> None:
        if trainer.is_global_zero and not npu():
            _say_once(f"{VARIABLE} is cpu" if chips() else "no Ascend NPU was found")

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return dict(module.memory_stats(device)) if (module := npu()) else {}

    def teardown(self) -> None:
        if module := npu():
            module.empty_cache()


accept_as("accelerators.Accelerator", NPUAccelerator)


@functools.cache
def _say_once(cause: str) -> None:
    print(f"ge_builder: {cause}; Lightning runs on the CPU", file=sys.stderr, flush=True)


def _choose_strategy(connector: Any, ids: list[int]) -> None:
    """Ours in place of "auto" and of the names of DDP, which would mean the CPU and CUDA's streams."""
    name, strategies = connector._strategy_flag, package_of(connector).strategies
    registry = strategies.StrategyRegistry
    if name == "auto":
        is_notebook = hasattr(sys, "ps1") or sys.flags.interactive
        is_alone_on_its_host = os.environ.get("LOCAL_WORLD_SIZE") == "1" and os.environ.get("WORLD_SIZE", "1") != "1"
        several = len(ids) > 1 or connector._num_nodes_flag > 1 or is_alone_on_its_host
        name = "single_npu" if not several else "ddp_notebook" if is_notebook else "ddp"
    if name == "single_npu":
        connector._strategy_flag = registry[name]["strategy"](ids[0])
    elif isinstance(name, str) and registry[name]["strategy"] is strategies.DDPStrategy:
        connector._strategy_flag = registry["npu_parallel"]["strategy"](**registry[name]["init_params"])


def _choose_precision(connector: Any) -> None:
    """Lightning's own mixed precision would autocast for CUDA, which does nothing here."""
    if connector._precision_plugin_flag is None and connector._precision_flag == "16-mixed":
        connector._precision_plugin_flag = NpuMixedPrecisionPlugin("O1")
    elif connector._precision_plugin_flag is None and connector._precision_flag == "bf16-mixed":
        plugins = package_of(connector).plugins
        connector._precision_plugin_flag = plugins.MixedPrecision("bf16-mixed", torch_device(0).type)
