"""Complex tensors, which rotary embeddings use and boards lack. Each is held as a real one with a last axis of 2."""

from __future__ import annotations

from typing import Any, NamedTuple

from ge_builder.importers.pytorch.table import CONVERTERS, Conversion, mapped, refuse_unless
from ge_builder.ir import Value
from ge_builder.ops.editing.builder import shape_of

_LINEAR = frozenset(
    [
        "alias",
        "cat",
        "clone",
        "contiguous",
        "detach",
        "expand",
        "flatten",
        "index",
        "index_select",
        "neg",
        "permute",
        "reshape",
        "select",
        "slice",
        "squeeze",
        "stack",
        "sum",
        "t",
        "to",
        "_to_copy",
        "transpose",
        "type_as",
        "unflatten",
        "unsqueeze",
        "view",
        "_unsafe_view",
    ]
)
"""These act on the real and the imaginary part alike."""


class Complex:
    """A complex operand of a converter."""

    def __init__(self, value: Value) -> None:
        self.value = value


class _Parts(NamedTuple):
    real: Value
    imaginary: Value


def _parts(b: Conversion, x: Any) -> _Parts:
    if isinstance(x, Complex):
        node = x.value.node
        is_packed = node.op_type == "Pack" and len(node.inputs) == 2 and node.attrs.get("axis") == -1
        return _Parts(*(node.inputs if is_packed else b.call("Unpack", x.value, num=2, axis=-1)))
    real, imaginary = (x.real, x.imag) if isinstance(x, complex) else (x, 0)
    return _Parts(b.tensor(real, b.dtype), b.tensor(imaginary, b.dtype))


def _packed(b: Conversion, *parts: Value) -> Any:
    return b.call("Pack", [b.broadcast(b.cast(x, b.dtype), b.shape) for x in parts], axis=-1)


def convert_complex(name: str, b: Conversion, *args: Any, **kwargs: Any) -> Any:
    """The converter of every operator that takes or gives a complex tensor."""
    first, is_complex = args[0], b.examples[0].is_complex()
    if name in ("view_as_complex", "view_as_real"):
        return first.value if isinstance(first, Complex) else first
    if name in ("real", "imag"):
        return _parts(b, first)[name == "imag"]
    if name == "complex":
        return _packed(b, *args)
    if name == "polar":
        return _packed(b, *(b.call("Mul", first, b.call(part, args[1])) for part in ("Cos", "Sin")))
    if name in ("conj", "_conj", "conj_physical"):
        real, imaginary = _parts(b, first)
        return _packed(b, real, b.call("Neg", imaginary))
    if name in ("add", "sub", "mul") and kwargs.get("alpha", 1) == 1:
        x, y = ([b.cast(part, b.dtype) for part in _parts(b, z)] for z in args[:2])
        if name != "mul":
            return _packed(b, *(b.call(name.title(), *pair) for pair in zip(x, y, strict=True)))
        if not isinstance(args[1], Complex | complex):
            return _packed(b, *(b.call("Mul", part, y[0]) for part in x))
        real = b.call("Sub", b.call("Mul", x[0], y[0]), b.call("Mul", x[1], y[1]))
        return _packed(b, real, b.call("Add", b.call("Mul", x[1], y[0]), b.call("Mul", x[0], y[1])))
    refuse_unless(name in _LINEAR and is_complex, "it is not converted for complex tensors")

    def part(x: Any, k: int) -> Any:
        return _parts(b, x)[k] if isinstance(x, Complex) else b.full(shape_of(x), 0, b.dtype) if k else x

    each = [[mapped(first, lambda x, k=k: part(x, k)), *args[1:]] for k in (0, 1)]  # type: ignore[misc]
    return _packed(b, *(CONVERTERS[f"aten.{name}"](b, *operands, **kwargs) for operands in each))
