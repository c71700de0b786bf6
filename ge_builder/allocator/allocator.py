"""GE's interface for device memory. Subclasses can be defined; a `Session` refuses to use one without a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

__all__ = ["Allocator", "MemBlock"]


@dataclass(frozen=True, eq=False)
class MemBlock:
    addr: int
    size: int


class Allocator(ABC):
    @abstractmethod
    def malloc(self, size: int) -> MemBlock: ...

    @abstractmethod
    def free(self, block: MemBlock) -> None: ...
