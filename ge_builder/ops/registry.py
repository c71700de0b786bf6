"""Which code stands behind an operator's name: a built-in class, or a function that the user registered."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, overload

from ge_builder.error import ArgumentTypeError, InvalidValueError
from ge_builder.ir import AttrType, Kind, Node, Proto
from ge_builder.ops import families
from ge_builder.ops.base import DECLARED, Op
from ge_builder.ops.compute.foreign import Foreign, user_kernels
from ge_builder.ops.families.collective.merged import Merged, is_merged

F = TypeVar("F", bound=Callable[..., Any])
_STRUCTURAL = {"graph", "control", "collective", "fused_collective"}
_STANDS_FOR: Mapping[Kind, Collection[Kind | None]] = {
    Kind.REQUIRED: {Kind.REQUIRED},
    Kind.OPTIONAL: {Kind.REQUIRED, Kind.OPTIONAL, None},
    Kind.DYNAMIC: {Kind.DYNAMIC},
}
_ALSO_READ_AS = {(AttrType.Type, AttrType.Int), (AttrType.Int, AttrType.Float), (AttrType.Int, AttrType.Bool)}


@functools.cache
def operators() -> Mapping[str, type[Op]]:
    """Every built-in operator by name, family by family."""
    for module in pkgutil.walk_packages(families.__path__, f"{families.__name__}."):
        importlib.import_module(module.name)
    return dict(sorted(DECLARED.items(), key=lambda item: (item[1].family, item[0])))


def prototype(name: str) -> Proto:
    return operators()[name].proto


def op_for(node: Node) -> Op:
    """The call that `node` stands for. A user's kernel wins over a built-in operator of the same name."""
    name = node.proto.name
    cls = operators().get(name)
    if cls is not None and node.proto is not cls.proto and is_merged(node, cls):
        return Merged(node, cls)
    if cls is None or name in user_kernels or (node.proto is not cls.proto and not fits(node.proto, cls.proto)):
        return Foreign(node)
    return cls(node)


@functools.lru_cache(maxsize=4096)
def fits(theirs: Proto, ours: Proto) -> bool:
    """Whether another release's prototype has our outputs and subgraphs, and the inputs and attributes that we need."""
    kinds = {port.name: port.kind for port in theirs.inputs}
    types = {(attr.type, ours.attr[attr.name].type) for attr in theirs.attrs if attr.name in ours.attr}
    return (
        [port.kind for port in theirs.outputs] == [port.kind for port in ours.outputs]
        and [graph.dynamic for graph in theirs.subgraphs] == [graph.dynamic for graph in ours.subgraphs]
        and all(kinds.get(port.name) in _STANDS_FOR[port.kind] for port in ours.inputs)
        and all(name in theirs.attr for name in ours.required_attrs)
        and all(a is b or (a, b) in _ALSO_READ_AS for a, b in types)
    )


@overload
def register_kernel(op_type: str) -> Callable[[F], F]: ...
@overload
def register_kernel(op_type: str, function: F) -> F: ...
def register_kernel(op_type: str, function: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Give the operator `op_type` a NumPy function, so that it runs on the CPU. Also a decorator.

    The function gets one read-only array per input (None for an absent one, a list for a dynamic one) and each
    attribute of the prototype by keyword. It returns an array, or a sequence with one per output. An output that has
    the name of an input overwrites it, so it changes a variable; the function may write to that input itself.
    """
    if not isinstance(op_type, str):
        raise ArgumentTypeError(f"register_kernel: op_type must be the operator's name, not {type(op_type).__name__}")
    if function is None:
        return lambda function: register_kernel(op_type, function)
    if not callable(function):
        raise ArgumentTypeError(f"register_kernel: the kernel of {op_type} must be a function")
    if op_type in operators() and operators()[op_type].family in _STRUCTURAL:
        raise InvalidValueError(f"register_kernel: {op_type} is run by the executor itself and takes no kernel")
    user_kernels[op_type] = function
    return function
