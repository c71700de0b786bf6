"""Scopes that apply to every node made inside them, in this thread, whichever builder makes it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ge_builder.error import InvalidValueError
from ge_builder.graph._arguments import expect, expect_list, wrong_type
from ge_builder.graph._attributes import stored_value

if TYPE_CHECKING:
    from ge_builder.es.tensor_holder import TensorHolder


class _Active(threading.local):
    name = ""
    attrs: Mapping[str, Any] = {}
    control: Sequence[TensorHolder] = ()


active = _Active()


@contextlib.contextmanager
def _setting(field: str, value: object) -> Iterator[None]:
    outer = getattr(active, field)
    setattr(active, field, value)
    try:
        yield
    finally:
        setattr(active, field, outer)


@contextlib.contextmanager
def attr_scope(attr_maps: Mapping[str, Any]) -> Iterator[None]:
    """Set these attributes on each node made inside. Nested scopes merge, and the inner one wins."""
    if not isinstance(attr_maps, Mapping):
        raise wrong_type("attr_maps", "a dict", attr_maps)
    with _setting("attrs", {**active.attrs, **{key: stored_value(key, value) for key, value in attr_maps.items()}}):
        yield


@contextlib.contextmanager
def control_dependency_scope(tensors: Sequence[TensorHolder]) -> Iterator[None]:
    """Give each node made inside a control edge from each of these tensors' nodes. Nested scopes add up."""
    from ge_builder.es.tensor_holder import TensorHolder

    with _setting("control", [*active.control, *expect_list("tensors", tensors, TensorHolder)]):
        yield


@contextlib.contextmanager
def name_scope(name: str) -> Iterator[str]:
    """Label the nodes made inside in errors, dumps and `fetch`; their names stay GE's.

    Nested labels join with dots, and the scope yields the joined one.
    """
    if not expect("name", name, str):
        raise InvalidValueError("name_scope needs a name that is not empty")
    with _setting("name", f"{active.name}.{name}" if active.name else name):
        yield active.name
