"""The one reduction kernel. Parts are combined in their order; half precision accumulates in float32."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ge_builder._arrays import Array
from ge_builder._onnxruntime import new_session
from ge_builder.error import DTypeError, InvalidValueError

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_ONNX_OPERATORS = {"sum": "Add", "prod": "Mul"}
_FLOAT16, _FLOAT32 = np.dtype(np.float16), np.dtype(np.float32)
_ONNX_FROM = 768
"""NumPy converts float16 one element at a time, so from this many on ONNX Runtime is faster."""
_BLOCK, _ONNX_BLOCK = 32768, 131072
"""Elements widened at a time, so that the float32 copies stay in cache."""

# An overflow must not warn or raise on some ranks in mid-collective. Entering `errstate` for each call would cost
# more than adding a small array does.
with np.errstate(all="ignore"):
    _QUIET = contextvars.copy_context()


@functools.cache
def name_of(dtype: np.dtype[Any]) -> str:
    """A dtype's name, cached: NumPy works it out each time, which takes as long as a small collective."""
    return dtype.name


def vet_reduction(name: str, reduction: object, dtype: np.dtype[Any] | None) -> str:
    if not isinstance(reduction, str) or reduction not in _UFUNCS:
        raise InvalidValueError(f'{name}: reduction is {reduction!r}; use "sum", "prod", "max" or "min"')
    if dtype is None or dtype.kind in "iu" or name_of(dtype) in ("float16", "bfloat16", "float32", "float64"):
        return reduction
    if dtype.kind == "c" and reduction in ("sum", "prod"):
        return reduction
    raise DTypeError(f'{name}: {dtype.name} can\'t be reduced with "{reduction}"; convert it to another dtype first')


@functools.cache
def accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which partial results of `dtype` are kept."""
    return _FLOAT32 if dtype.name in ("float16", "bfloat16") else dtype


def reduce_into(out: Array, parts: Sequence[Array], reduction: str) -> None:
    """Reduce flat arrays of one dtype and length into `out`, which may be the first or the second of them.

    Either side may have the other's `accumulator` dtype, to hold a partial result.
    """
    if _is_one_operation(out, parts, reduction):
        _QUIET.copy().run(_UFUNCS[reduction], parts[0], parts[1], out=out)
    else:
        _QUIET.copy().run(_reduce, out, parts, reduction)


def reducer(parts: Sequence[Array], reduction: str, scratch: Array) -> Callable[[Array], object]:
    """A function that reduces `parts` into its argument as `reduce_into` does, for buffers that are used repeatedly.

    All arrays are contiguous and of one dtype and shape, which need not be flat. Each call may write to `scratch`.
    """
    if _is_one_operation(scratch, parts, reduction):
        run, ufunc, (first, second) = _QUIET.copy().run, _UFUNCS[reduction], parts
        return lambda out: run(ufunc, first, second, out=out)
    parts = [part.reshape(-1) for part in parts]
    if not _suits_onnx(scratch, parts, reduction):
        return lambda out: reduce_into(out.ravel(), parts, reduction)
    session = _float16_session(reduction, len(parts), _FLOAT16, _FLOAT16)
    binding = session.io_binding()
    for index, part in enumerate(parts):
        binding.bind_input(f"x{index}", "cpu", 0, np.float16, part.shape, part.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float16, (scratch.size,), scratch.ctypes.data)

    binding.arrays = parts  # it holds only their addresses

    def bound(out: Array) -> None:
        session.run_with_iobinding(binding)
        out[...] = scratch

    return bound


def _is_one_operation(out: Array, parts: Sequence[Array], reduction: str) -> bool:
    if len(parts) != 2 or out.dtype is not parts[0].dtype:
        return False
    # NumPy's half-precision arithmetic also rounds once from float32, but slowly; its max picks the other of 0 and -0.
    return out.itemsize != 2 or (out.size < _ONNX_FROM and reduction in _ONNX_OPERATORS)


def _suits_onnx(out: Array, parts: Sequence[Array], reduction: str) -> bool:
    return out.size >= _ONNX_FROM and reduction in _ONNX_OPERATORS and _FLOAT16 in (parts[0].dtype, out.dtype)


def _reduce(out: Array, parts: Sequence[Array], reduction: str) -> None:
    ufunc, dtype = _UFUNCS[reduction], parts[0].dtype
    if len(parts) == 1:
        out[...] = parts[0]
    elif dtype == out.dtype == accumulator(dtype):
        _fold(ufunc, parts, out)
    elif _suits_onnx(out, parts, reduction):
        session = _float16_session(reduction, len(parts), dtype, out.dtype)
        for start in range(0, out.size, _ONNX_BLOCK):
            block = slice(start, start + _ONNX_BLOCK)
            out[block] = session.run(["y"], {f"x{index}": part[block] for index, part in enumerate(parts)})[0]
    else:
        for start in range(0, out.size, _BLOCK):
            block = slice(start, start + _BLOCK)
            total = parts[0][block].astype(_FLOAT32)
            for part in parts[1:]:
                ufunc(total, part[block].astype(_FLOAT32, copy=False), out=total)
            out[block] = total


def _fold(ufunc: np.ufunc, parts: Sequence[Array], out: Array) -> None:
    ufunc(parts[0], parts[1], out=out)
    for part in parts[2:]:
        ufunc(out, part, out=out)


@functools.lru_cache(maxsize=32)
def _float16_session(reduction: str, count: int, given: np.dtype[Any], wanted: np.dtype[Any]) -> Any:
    from onnx import TensorProto, helper

    given_type, wanted_type = map(helper.np_dtype_to_tensor_dtype, (given, wanted))
    nodes = [helper.make_node("Cast", ["x0"], ["total0"], to=TensorProto.FLOAT)]
    for index in range(1, count):
        operands = [f"total{index - 1}", f"wide{index}"]
        nodes.append(helper.make_node("Cast", [f"x{index}"], [f"wide{index}"], to=TensorProto.FLOAT))
        nodes.append(helper.make_node(_ONNX_OPERATORS[reduction], operands, [f"total{index}"]))
    nodes.append(helper.make_node("Cast", [f"total{count - 1}"], ["y"], to=wanted_type))
    inputs = [helper.make_tensor_value_info(f"x{index}", given_type, ["n"]) for index in range(count)]
    graph = helper.make_graph(nodes, reduction, inputs, [helper.make_tensor_value_info("y", wanted_type, ["n"])])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return new_session(model.SerializeToString())
