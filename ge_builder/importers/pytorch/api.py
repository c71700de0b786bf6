"""`from_torch` and `register_converter`. torch is imported when they are called."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ge_builder.error import ArgumentTypeError, UnsupportedError
from ge_builder.graph.graph import Graph


def require_packages(caller: str, *names: str) -> None:
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        raise UnsupportedError(f"{caller} needs {' and '.join(missing)}: pip install 'ge-builder[torch]'")


def from_torch(
    module: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> Graph:
    """The graph of a `torch.nn.Module` called on these examples, or of a `torch.export.ExportedProgram`.

    The graph's inputs are the tensors among the arguments, and its outputs those in the result, both flattened in
    order. `dynamic_shapes` is `torch.export.export`'s. Weights share the module's memory, which must then not change.
    """
    require_packages("from_torch", "torch")
    import torch

    from ge_builder.importers.pytorch.exporting import export
    from ge_builder.importers.pytorch.program import ProgramImport
    from ge_builder.importers.pytorch.progress import Progress

    if isinstance(module, torch.export.ExportedProgram):
        if dynamic_shapes is not None:
            raise ArgumentTypeError("an exported program has its sizes already; give dynamic_shapes to its export")
        name = "exported_program"
    elif not isinstance(module, torch.nn.Module):
        raise ArgumentTypeError(
            f"from_torch takes a torch.nn.Module or an ExportedProgram, not {type(module).__name__}"
        )
    elif args is None and not kwargs:
        raise ArgumentTypeError("from_torch needs example inputs for a module, as in from_torch(module, (x,))")
    else:
        name = type(module).__name__
    with Progress(name) as progress:
        if isinstance(module, torch.nn.Module):
            positional = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
            module = export(module, positional, dict(kwargs or {}), dynamic_shapes, progress)
        progress.stage("converting", len(module.graph.nodes))
        return ProgramImport(module, progress.advance).graph(name)


def register_converter(op: Any, converter: Callable[..., Any] | None = None) -> Any:
    """Say how a torch operator, such as `torch.ops.mylib.scale` or one overload of it, is built with ES calls.

    `converter` takes the operator's arguments, with a `TensorHolder` for each tensor and each symbolic number, and
    gives one for each result. It comes before our own. Without `converter`, this is a decorator.
    """
    require_packages("register_converter", "torch")
    from ge_builder.importers.pytorch.registering import name_of, register

    name = name_of(op)
    return register(name, converter) if converter is not None else lambda function: register(name, function)
