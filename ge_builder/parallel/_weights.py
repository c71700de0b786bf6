"""The weights of linear layers, float or quantised, and weights that are made of others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from ge_builder.compiler.quantization.weights import Coding, checked_group_size, coded
from ge_builder.error import DTypeError, InvalidValueError
from ge_builder.graph._arguments import expect_int
from ge_builder.graph._weight import Weight
from ge_builder.ir import DataType, Origin, WeightSource
from ge_builder.ir.dtypes import FLOATING, dtype_name
from ge_builder.ops.families.quant.packing import NIBBLES

_INT8, _INT4, _PACKED = DataType.DT_INT8, DataType.DT_INT4, DataType.DT_INT32
_QUANTISATION = ("scale", "offset", "group_size", "w8a8")


class _Pair(NamedTuple):
    weight: Any
    bias: Any = None


class Linear(_Pair):
    """A full weight, [outputs, inputs] as in PyTorch, and its bias: y = x @ weight.T + bias. It unpacks into those two.

    With a `scale` the weight is (weight + offset) * scale, and is int8, int4, or int32 with eight 4-bit numbers in each
    element. The scale is one number, [outputs], or [outputs, groups] for groups of `group_size` inputs, which by
    default divide the inputs evenly. With `w8a8`, each token's activations are rounded to int8 as well.

    The weights of a stack of experts have one more axis in front.
    """

    scale: Any = None
    offset: Any = None
    group_size: int | None = None
    w8a8: bool = False

    def __new__(
        cls,
        weight: Any,
        bias: Any = None,
        scale: Any = None,
        *,
        offset: Any = None,
        group_size: int | None = None,
        w8a8: bool = False,
    ) -> Self:
        self = super().__new__(cls, weight, bias)
        self.scale, self.offset, self.group_size, self.w8a8 = scale, offset, group_size, w8a8
        return self

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**(self._asdict() | {name: getattr(self, name) for name in _QUANTISATION} | changes))

    def quantized(self, mode: str = "int8", *, group_size: int | None = None) -> Linear:
        """This layer with its float weight rounded as `ge_builder.quantize` does it, when a part of it is read."""
        size, weight = checked_group_size(mode, group_size), Weight.of(self.weight)
        if weight.dtype not in FLOATING or len(weight.shape) not in (2, 3) or 0 in weight.shape:
            raise InvalidValueError(f"only a float weight [outputs, inputs] or a stack is quantised, not {weight}")
        inputs = weight.shape[-1]
        dtype = _INT8 if mode != "int4" else _PACKED if len(weight.shape) == 2 and inputs % size == 0 else _INT4
        coding = Coding(dtype, size, DataType.DT_FLOAT if weight.dtype is DataType.DT_DOUBLE else weight.dtype)
        found = coded(weight._origin, coding, "weight", look_outside=False)
        codes, scales = (Weight._from(origin, weight._may_change) for origin in found[:2])
        codes = along(codes, -1, slice(0, inputs)) if any(found.padding) else codes
        return Linear(codes, self.bias, scales, group_size=size or None, w8a8=mode == "w8a8")


@dataclass(frozen=True)
class Parts:
    """A `Linear` that was checked, or a part of one. Scales and offsets are [..., outputs, groups]."""

    weight: Weight
    bias: Weight | None
    inputs: int
    scales: Weight | None = None
    offsets: Weight | None = None
    group_size: int = 0
    w8a8: bool = False
    padding: tuple[int, int] = (0, 0)
    """How many inputs a quantised weight has before and after this part's own, to fill its groups."""

    @property
    def outputs(self) -> int:
        return self.weight.shape[-2]

    @property
    def form(self) -> object:
        """Equal for layers that can be joined into one."""
        if self.scales is None:
            return None
        return self.weight.dtype, self.scales.dtype, self.offsets is None, self.group_size, self.w8a8

    def rows(self, part: slice) -> Parts:
        bias = self.bias and along(self.bias, -1, part)
        return replace(self._changed(lambda x: along(x, -2, part)), bias=bias)

    def columns(self, part: slice) -> Parts:
        """These inputs, with the whole of each group and packed element that they touch."""
        if self.scales is None:
            return replace(self, weight=along(self.weight, -1, part), inputs=part.stop - part.start)
        each = NIBBLES if self.weight.dtype is _PACKED else 1
        unit = self.group_size or (2 if self.weight.dtype is _INT4 else each)
        first, end = part.start // unit, -(-part.stop // unit)
        weight = along(self.weight, -1, slice(first * unit // each, end * unit // each))
        if missing := (end - first) * unit // each - weight.shape[-1]:
            weight = Weight.concatenate([weight, zeros([*weight.shape[:-1], missing], weight)], -1)
        parts = self._changed(lambda x: along(x, -1, slice(first, end))) if self.group_size else self
        padding = part.start - first * unit, end * unit - part.stop
        return replace(parts, weight=weight, inputs=part.stop - part.start, padding=padding)

    def _changed(self, change: Callable[[Weight], Weight]) -> Parts:
        scales, offsets = (x and change(x) for x in (self.scales, self.offsets))
        return replace(self, weight=change(self.weight), scales=scales, offsets=offsets)


def along(weight: Weight, axis: int, part: slice) -> Weight:
    return weight[(*[slice(None)] * (axis % len(weight.shape)), part)]


def as_linear(linear: Any) -> Linear:
    if isinstance(linear, Linear):
        return linear
    return Linear(*linear) if isinstance(linear, tuple) and len(linear) == 2 else Linear(linear)


def linear_parts(layer: str, linear: Any, *, is_stack: bool = False) -> Parts:
    """A `Linear`, a pair, or a weight alone. A stack of experts may also be a list with one of those for each."""
    if is_stack and isinstance(linear, list):
        return _stack(layer, [linear_parts(layer, expert) for expert in linear])
    linear = as_linear(linear)
    weight, bias = Weight.of(linear.weight), None if linear.bias is None else Weight.of(linear.bias)
    if len(weight.shape) != 2 + is_stack or (bias is not None and bias.shape != weight.shape[:-1]):
        found, axes = f"{weight}" + ("" if bias is None else f" and {bias}"), "experts, " * is_stack + "outputs"
        raise InvalidValueError(f"{layer}: a weight must be [{axes}, inputs] and a bias [{axes}], not {found}")
    if linear.scale is not None:
        return _quantized_parts(layer, linear, weight, bias)
    if linear.offset is not None or linear.group_size is not None or linear.w8a8:
        raise InvalidValueError(
            f"{layer}: offset, group_size and w8a8 need an integer weight with its scale; "
            "Linear(weight).quantized(mode) makes those of a float weight"
        )
    return Parts(weight, bias, weight.shape[-1])


def _quantized_parts(layer: str, linear: Linear, weight: Weight, bias: Weight | None) -> Parts:
    is_stack = len(weight.shape) == 3
    if weight.dtype not in (_INT8, _INT4, *[_PACKED] * (not is_stack)):
        wanted = "int8 or int4" if is_stack else "int8, int4, or int32 with eight 4-bit numbers in each element"
        raise DTypeError(f"{layer}: a weight with a scale must be {wanted}, not {dtype_name(weight.dtype)}")
    inputs = weight.shape[-1] * (NIBBLES if weight.dtype is _PACKED else 1)
    scales = _factors(layer, "scale", linear.scale, weight)
    offsets = None if linear.offset is None else _factors(layer, "offset", linear.offset, weight)
    groups = scales.shape[-1]
    size = inputs // max(groups, 1) if linear.group_size is None else expect_int("group_size", linear.group_size)
    if size < 1 or -(-inputs // size) != groups or (linear.group_size is None and inputs % size):
        raise InvalidValueError(
            f"{layer}: {inputs} inputs don't make the scale's {groups} groups"
            + ("; give the group_size" if linear.group_size is None else f" of {size}")
        )
    if groups > 1 and weight.dtype is _PACKED and size % NIBBLES:
        raise InvalidValueError(f"{layer}: the groups of a packed weight must be a multiple of 8, not {size}")
    if offsets is not None and offsets.shape != scales.shape:
        raise InvalidValueError(f"{layer}: the offset must have the shape of the scale, {list(scales.shape)}")
    if linear.w8a8 and (weight.dtype is not _INT8 or groups > 1 or offsets or (is_stack and bias)):
        raise InvalidValueError(
            f"{layer}: w8a8 takes an int8 weight with one scale for each output, no offset, and for experts no bias"
        )
    return Parts(weight, bias, inputs, scales, offsets, size * (groups > 1), bool(linear.w8a8))


def _factors(layer: str, name: str, given: Any, weight: Weight) -> Weight:
    """A scale or an offset as [..., outputs, groups]."""
    factors, rows = Weight.of(np.array(given, np.float32) if isinstance(given, Real) else given), weight.shape[:-1]
    if name == "scale" and factors.dtype not in FLOATING:
        raise DTypeError(f"{layer}: a scale must be a float, not {dtype_name(factors.dtype)}")
    if factors.shape == rows:
        return factors.reshape(*rows, 1)
    if factors.shape[:-1] == rows:
        return factors
    if set(factors.shape) - {1}:
        raise InvalidValueError(
            f"{layer}: the {name} of {weight} must be one number, {list(rows)}, or that with a last axis of groups, "
            f"not {list(factors.shape)}"
        )

    def read(region: tuple[slice, ...]) -> Any:
        return np.broadcast_to(factors.read().reshape(()), [part.stop - part.start for part in region])

    source = factors._origin.pieces[0].source
    key = f"repeated:{factors._origin.pieces[0].start}:{source.key}"
    spread = WeightSource(key, (*rows, 1), factors.dtype, source.name, read if factors.has_data else None)
    return Weight._from(Origin.of(spread), factors._may_change)


def _stack(layer: str, experts: Sequence[Parts]) -> Parts:
    if len({(x.weight.shape, x.form) for x in experts}) != 1:
        raise InvalidValueError(f"{layer}: it needs one or more experts, whose weights have one shape and one form")
    if experts[0].scales is not None and experts[0].weight.dtype is _PACKED:
        raise DTypeError(f"{layer}: experts take no packed weights; stack them, or give each as int4")
    if experts[0].w8a8 and any(x.bias for x in experts):
        raise InvalidValueError(f"{layer}: experts take no bias with w8a8")
    single = [
        replace(x._changed(lambda w: w.reshape(1, *w.shape)), bias=x.bias and x.bias.reshape(1, -1)) for x in experts
    ]
    return joined(layer, single, 0)


def joined(layer: str, layers: Sequence[Parts], axis: int) -> Parts:
    """Layers of one form, end to end along their experts or their outputs. A missing bias is zeros."""

    def join(name: str, weights: Sequence[Weight | None]) -> Weight | None:
        present = [x for x in weights if x is not None]
        if len({x.dtype for x in present}) > 1:
            raise DTypeError(
                f"{layer}.{name} is held as one tensor, but its parts are {', '.join(x.dtype.name for x in present)}; "
                "convert them, or give TensorParallel a dtype"
            )
        return Weight.concatenate(present, axis) if present else None

    like = next((x.bias for x in layers if x.bias is not None), None)
    found: dict[str, Any] = {
        name: join(name, [getattr(x, name) for x in layers]) for name in ("weight", "scales", "offsets")
    }
    bias = like and join("bias", [x.bias or zeros(x.weight.shape[:-1], like) for x in layers])
    return replace(layers[0], bias=bias, **found)


def zeros(shape: Sequence[int], like: Weight, dtype: DataType | None = None) -> Weight:
    """Zeros, which have no data if `like` has none."""
    dtype = like.dtype if dtype is None else dtype
    return Weight._from(Origin.of(WeightSource.of_zeros(shape, dtype, readable=like.has_data)))
