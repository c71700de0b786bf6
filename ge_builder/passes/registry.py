"""The passes that are registered in this process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ge_builder.error import InvalidValueError
from ge_builder.graph._arguments import expect, wrong_type
from ge_builder.passes.base import DecomposePass, FusionBasePass, PassStage, PatternFusionPass

__all__ = [
    "PassDescriptor",
    "clear_registered_passes",
    "get_registered_pass_by_descriptor_key",
    "get_registered_pass_dicts",
    "get_registered_passes",
    "register_decompose_pass",
    "register_fusion_pass",
]

P = TypeVar("P", bound=type[FusionBasePass])


@dataclass(frozen=True)
class PassDescriptor:
    """A registered pass. `kind` is "fusion_base", "pattern_fusion" or "decompose"."""

    descriptor_key: str
    pass_name: str
    module_name: str
    class_name: str
    stage: PassStage
    kind: str
    cls: type[FusionBasePass]
    op_types: list[str] = field(default_factory=list)

    def to_bridge_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "cls"}
        return fields | {"stage": self.stage.value, "op_types": list(self.op_types)}


lock = threading.RLock()
by_name: dict[str, PassDescriptor] = {}


def register_fusion_pass(*, name: str, stage: PassStage, kind: str | None = None) -> Callable[[P], P]:
    """Register a `FusionBasePass` or a `PatternFusionPass`. It runs on the graphs that are added from now on."""

    def register(cls: P) -> P:
        _require_subclass(cls, FusionBasePass)
        own_kind = "pattern_fusion" if issubclass(cls, PatternFusionPass) else "fusion_base"
        return _register(cls, name, stage, kind or own_kind, [])

    return register


def register_decompose_pass(*, name: str, stage: PassStage, op_types: Iterable[str]) -> Callable[[P], P]:
    """Register a `DecomposePass` for the nodes of these types."""
    types = list(op_types) if isinstance(op_types, Iterable) and not isinstance(op_types, str | bytes) else None
    if types is None or not all(isinstance(op_type, str) and op_type for op_type in types):
        raise wrong_type("op_types", "a list of operators' names", op_types)
    if not types:
        raise InvalidValueError("op_types must name at least one operator")

    def register(cls: P) -> P:
        _require_subclass(cls, DecomposePass)
        _register(cls, name, stage, "decompose", types)
        cls.op_types = list(types)  # type: ignore[attr-defined]
        return cls

    return register


def _require_subclass(cls: object, base: type) -> None:
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise wrong_type("what is registered", f"a subclass of {base.__name__}", cls)


def _register(cls: P, name: str, stage: PassStage, kind: str, op_types: list[str]) -> P:
    if not expect("name", name, str):
        raise InvalidValueError("a pass needs a name that is not empty")
    if stage not in list(PassStage):
        raise wrong_type("stage", "a PassStage", stage)
    key = f"{cls.__module__}:{cls.__name__}:{name}"
    descriptor = PassDescriptor(key, name, cls.__module__, cls.__name__, PassStage(stage), kind, cls, op_types)
    with lock:
        if (other := by_name.setdefault(name, descriptor)) is not descriptor:
            raise InvalidValueError(
                f'the pass name "{name}" already exists, for {other.class_name} in {other.module_name}; '
                "choose another, or call clear_registered_passes"
            )
    cls.__ge_pass_descriptor__ = descriptor  # type: ignore[attr-defined]
    return cls


def clear_registered_passes() -> None:
    by_name.clear()


def get_registered_passes() -> list[PassDescriptor]:
    return list(by_name.values())


def get_registered_pass_dicts() -> list[dict[str, Any]]:
    return [descriptor.to_bridge_dict() for descriptor in get_registered_passes()]


def get_registered_pass_by_descriptor_key(descriptor_key: str) -> PassDescriptor | None:
    return next((x for x in get_registered_passes() if x.descriptor_key == descriptor_key), None)
