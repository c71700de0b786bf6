"""The call of `torch.export`."""

from __future__ import annotations

import contextlib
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
    with contextlib.ExitStack() as hooks, torch.no_grad(), exportable(module):
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(progress.advance))
        try:
            return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
        except Exception as error:
            name = type(getattr(module, "wrapped", module)).__name__
            raise UnsupportedError(f"torch.export can't trace {name}: {type(error).__name__}: {error}") from error
