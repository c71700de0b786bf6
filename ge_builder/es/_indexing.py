"""Python's index syntax as the operands of StridedSlice."""

from __future__ import annotations

from typing import Any

from ge_builder.graph._arguments import expect_int, wrong_type


def strided_slice_arguments(index: Any) -> tuple[list[int], list[int], list[int], dict[str, int]]:
    begin, end, strides = [], [], []
    masks = dict.fromkeys(("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), 0)
    for position, item in enumerate((index if isinstance(index, tuple) else (index,)) or (...,)):
        bit, start, stop, step = 1 << position, 0, 0, 1
        if item is Ellipsis:
            masks["ellipsis_mask"] |= bit
        elif item is None:
            masks["new_axis_mask"] |= bit
        elif isinstance(item, slice):
            masks["begin_mask"] |= bit if item.start is None else 0
            masks["end_mask"] |= bit if item.stop is None else 0
            start, stop, step = (
                default if bound is None else expect_int("a slice's bound", bound)
                for bound, default in ((item.start, 0), (item.stop, 0), (item.step, 1))
            )
        elif isinstance(item, bool) or not hasattr(item, "__index__") or getattr(item, "shape", ()) != ():
            raise wrong_type("an index", "an int, a slice, ... or None (for a list or a tensor, use GatherV2)", item)
        else:
            masks["shrink_axis_mask"] |= bit
            start = expect_int("an index", item)
            stop = start + 1
        begin.append(start)
        end.append(stop)
        strides.append(step)
    return begin, end, strides, masks
