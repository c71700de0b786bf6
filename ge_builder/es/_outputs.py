"""The results of operators with several outputs, which say so when they are used as one tensor."""

from __future__ import annotations

from typing import Any, NoReturn, TypeVar

from ge_builder.error import ArgumentTypeError
from ge_builder.es.tensor_holder import TensorHolder

T = TypeVar("T", bound=type)
_OPERATIONS = ["radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "matmul", "rmatmul", "pow", "rpow", "neg"]


def several_outputs(cls: T) -> T:
    """Give a NamedTuple of outputs errors in place of a tuple's arithmetic and of missing tensor attributes."""
    members: dict[str, Any] = {f"__{name}__": _refuse for name in _OPERATIONS}
    members |= {f"__{name}__": _among_tuples(name) for name in ("add", "lt", "le", "gt", "ge")}
    members |= {"__radd__": _add_to_tuple, "__getattr__": _missing, "_use_one": _use_one, "__array_ufunc__": None}
    for name, member in members.items():
        setattr(cls, name, member)
    return cls


def _use_one(self: Any) -> str:
    first, *others = (f".{name}" for name in self._fields)
    return f"{type(self).__name__.removesuffix('Output')} has several outputs; use {first} (or {', '.join(others)})"


def _refuse(self: Any, *operands: object) -> NoReturn:
    raise ArgumentTypeError(_use_one(self))


def _among_tuples(name: str) -> Any:
    method = getattr(tuple, f"__{name}__")
    return lambda self, other: method(self, other) if isinstance(other, tuple) else _refuse(self)


def _add_to_tuple(self: Any, other: object) -> Any:
    return NotImplemented if isinstance(other, tuple | list) else _refuse(self)


def _missing(self: Any, name: str) -> NoReturn:
    if not name.startswith("_") and hasattr(TensorHolder, name):
        raise ArgumentTypeError(f".{name} belongs to one tensor, but {_use_one(self)}")
    raise AttributeError(f"{type(self).__name__} has no {name!r}; its outputs are {', '.join(self._fields)}")
