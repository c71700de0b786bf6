"""PyTorch Lightning on Ascend NPUs, or on the CPU where there is none.

The classes work with a `Trainer` of the package `lightning` or of `pytorch_lightning`. Importing this module registers
the accelerator "npu" and the strategies "single_npu" and "npu_parallel" with both.
"""

from ge_builder.lightning._accelerator import NPUAccelerator
from ge_builder.lightning._packages import PACKAGES as _PACKAGES
from ge_builder.lightning._precision import NpuMixedPrecisionPlugin
from ge_builder.lightning._strategies import NPUParallelStrategy, SingleNPUStrategy

__all__ = ["NPUAccelerator", "NPUParallelStrategy", "NpuMixedPrecisionPlugin", "SingleNPUStrategy"]

for _package in _PACKAGES:
    NPUAccelerator.register_accelerators(_package.accelerators.AcceleratorRegistry)
    SingleNPUStrategy.register_strategies(_package.strategies.StrategyRegistry)
    NPUParallelStrategy.register_strategies(_package.strategies.StrategyRegistry)
