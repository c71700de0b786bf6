"""GE's `ge.allocator`."""

from ge_builder.allocator.allocator import Allocator, MemBlock

__all__ = ["Allocator", "MemBlock"]
