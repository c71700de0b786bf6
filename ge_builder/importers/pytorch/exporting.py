"""The call of `torch.export`."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import torch

from ge_builder.error import UnsupportedError
from ge_builder.importers.pytorch.progress import Progress
from ge_builder.importers.pytorch.sharded import exportable


def export(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any, progress: Progress
) -> torch.export.ExportedProgram:
    """The program as it was traced. It is not decomposed, so that linear layers and attention stay whole."""
    layers = [layer for x in module.modules() if isinstance(x, torch.nn.ModuleList) for layer in x if layer is not None]
    progress.stage("tracing", len(layers))
    with contextlib.ExitStack() as restore, torch.no_grad(), exportable(module):
        for layer in layers:
            restore.enter_context(layer.register_forward_pre_hook(progress.advance))
        _configure_transformers(restore, module)
        try:
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
        except UnsupportedError:
            raise
        except Exception as error:
            name = type(getattr(module, "wrapped", module)).__name__
            raise UnsupportedError(f"torch.export can't trace {name}: {type(error).__name__}: {error}") from error


def set_within(restore: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute until `restore` closes."""
    restore.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _configure_transformers(restore: contextlib.ExitStack, module: torch.nn.Module) -> None:
    """Models of transformers use the implementations that can be exported, and return no cache unless asked to."""
    kind = getattr(sys.modules.get("transformers.configuration_utils"), "PreTrainedConfig", ())
    configs = {id(config): config for x in module.modules() if isinstance(config := getattr(x, "config", None), kind)}
    for config in configs.values():
        if config._attn_implementation not in (None, "eager", "sdpa"):
            set_within(restore, config, "_attn_implementation_internal", "eager")
        if config._experts_implementation not in (None, "grouped_mm"):
            set_within(restore, config, "_experts_implementation_internal", "grouped_mm")
        if getattr(config, "use_cache", False):
            set_within(restore, config, "use_cache", False)
