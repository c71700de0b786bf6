"""A folder of safetensors as lazy weights under the model's own names.

transformers says how a checkpoint's tensors become the model's, such as by stacking experts. Its conversions are run
on tensors that only record them, so that reading a part of a weight reads only that part of the files.
"""

from __future__ import annotations

import copy
import functools
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping

from ge_builder.error import InvalidValueError, UnsupportedError
from ge_builder.graph._weight import Weight
from ge_builder.importers.pytorch.table import mapped
from ge_builder.ir import Array
from ge_builder.ir.dtypes import dtype_name
from ge_builder.ir.origin import Region

_MOST_NAMED = 5


def checkpoint_weights(model: Any, folder: Path) -> dict[str, Weight]:
    wanted = model.state_dict(keep_vars=True)
    found = _converted(model, wanted, _stored(folder))
    by_tensor = {id(wanted[name]): weight for name, weight in reversed(found.items()) if name in wanted}
    if missing := [name for name, tensor in wanted.items() if id(tensor) not in by_tensor]:
        more = f" and {len(missing) - _MOST_NAMED} more" * (len(missing) > _MOST_NAMED)
        raise InvalidValueError(f"the checkpoint in {folder} lacks {', '.join(missing[:_MOST_NAMED])}{more}")
    weights = {}
    for name, tensor in wanted.items():
        weight = (found.get(name) or by_tensor[id(tensor)]).astype(tensor.dtype)
        if weight.shape != tensor.shape:
            raise InvalidValueError(
                f"{name} has the shape {list(weight.shape)} in {folder}, but config.json implies {list(tensor.shape)}"
            )
        weights[name] = Weight(weight.shape, weight.dtype, functools.partial(_read, weight), name)
    return weights


def _read(weight: Weight, region: Region) -> Array:
    return weight[region].read()


def _stored(folder: Path) -> dict[str, Callable[[], Weight]]:
    """Each tensor of the files, by its name there."""
    index, files = folder / "model.safetensors.index.json", ["model.safetensors"]
    if index.is_file() and not (folder / files[0]).is_file():
        try:
            files = sorted(set(json.loads(index.read_text("utf-8-sig"))["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InvalidValueError(f"{index} is no index of safetensors: {error!r}") from None
    elif not (folder / files[0]).is_file():
        raise InvalidValueError(
            f"{folder} has no model.safetensors, and pickled weights are never read; save the model with "
            "save_pretrained, or pass weights=False"
        )
    stored: dict[str, Callable[[], Weight]] = {}
    for name in files:
        if Path(name).name != name:
            raise InvalidValueError(f'{index} names "{name}", which is outside its folder')
        try:
            with safe_open(folder / name, "numpy") as file:
                keys = file.keys()
        except (SafetensorError, OSError) as error:
            raise InvalidValueError(f"can't read {folder / name}: {error}") from None
        stored |= {key: functools.partial(Weight.from_safetensors, folder / name, key) for key in keys}
    return stored


def _converted(model: Any, wanted: dict[str, Any], stored: dict[str, Callable[[], Weight]]) -> dict[str, Weight]:
    mapping = get_model_conversion_mapping(model)
    renamings = [x for x in mapping if isinstance(x, conversions.WeightRenaming)]
    converters = [x for x in mapping if isinstance(x, conversions.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found, pending = {}, dict[str, Any]()
    for key in sorted(stored, key=conversions.dot_natural_key):
        name, pattern = conversions.rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted:
            name, pattern = key, None
        if pattern is not None:
            if name not in pending:
                pending[name] = copy.deepcopy(by_pattern[pattern])
            pending[name].add_tensor(name, key, pattern, _Lazy(stored[key]()))
        elif name in wanted:
            found[name] = stored[key]()
    for first, converter in pending.items():
        for name, made in converter.convert(first, model=model, config=model.config).items():
            found[name] = (made[0] if isinstance(made, list) else made).weight
    return found


class _Lazy(torch.Tensor):
    """A tensor with no elements, on which operators that move elements act as on its `Weight`."""

    weight: Weight

    def __new__(cls, weight: Weight) -> _Lazy:
        self: _Lazy = cls._make_wrapper_subclass(cls, weight.shape, dtype=getattr(torch, dtype_name(weight.dtype)))
        self.weight = weight
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def on_meta(x: Any) -> Any:
            return torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, torch.Tensor) else x

        result = func(*mapped(args, on_meta), **(kwargs or {}))
        first, *rest = mapped(args, lambda x: x.weight if isinstance(x, _Lazy) else x)
        return mapped(_moved(func.overloadpacket.__name__, first, rest, result), _Lazy)


def _moved(name: str, x: Any, args: list[Any], result: Any) -> Any:
    """What the operator `name` gives for the weight x, or the list of weights x. `result` has the shapes."""
    dim = args[0] if args else 0
    if name in ("view", "_unsafe_view", "squeeze", "unsqueeze", "clone", "detach", "alias", "_to_copy"):
        return x.reshape(result.shape).astype(result.dtype)
    if name == "cat":
        return Weight.concatenate(x, dim % result.dim())
    if name == "stack":
        shape = [1 if axis == dim % result.dim() else size for axis, size in enumerate(result.shape)]
        return Weight.concatenate([part.reshape(shape) for part in x], dim % result.dim())
    if name in ("t", "transpose", "permute"):
        order, (first, second) = list(range(len(x.shape))), args if name == "transpose" else (0, -1)
        order[first], order[second] = order[second], order[first]
        return x.transpose(dim if name == "permute" else order)
    if name == "slice" and args[3:] in ([], [1]):
        return _along(x, dim, slice(*[*args[1:3], None, None][:2]))
    if name == "select":
        return _along(x, dim, args[1])
    if name == "unbind":
        return [_along(x, dim, index) for index in range(len(result))]
    if name in ("split", "split_with_sizes"):
        dim = args[1] if len(args) > 1 else 0
        ends = [sum(part.shape[dim] for part in result[:count]) for count in range(len(result) + 1)]
        return [_along(x, dim, slice(start, end)) for start, end in itertools.pairwise(ends)]
    raise UnsupportedError(
        f"transformers converts this checkpoint with aten.{name}, which can't be put off until a weight is read; "
        "load the model with from_pretrained, and pass that"
    )


def _along(x: Weight, axis: int, index: int | slice) -> Weight:
    return x[(*[slice(None)] * (axis % len(x.shape)), index)]
