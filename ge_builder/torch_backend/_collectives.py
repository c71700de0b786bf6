"""torch's collectives as calls of `comm`. Each function checks its arguments at once, and returns the step to run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ge_builder._arrays import Array
from ge_builder.comm.calls import Caller
from ge_builder.comm.framework_communicator import FrameworkCommunicator
from ge_builder.error import DTypeError, InvalidValueError, ShapeError, UnsupportedError
from ge_builder.torch_backend._memory import Buffer, joined

Step = Callable[[], None]
Tensors = Sequence[torch.Tensor]

_REDUCTIONS = {"SUM": "sum", "AVG": "sum", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_BITWISE: dict[str, np.ufunc] = {"BAND": np.bitwise_and, "BOR": np.bitwise_or, "BXOR": np.bitwise_xor}
_BYTE = np.dtype(np.uint8)
_LISTED: dict[str, Any] = {"in_pieces": True, "variant": "as a list"}


class Collectives:
    """The steps of one call, which messages name `operator`."""

    def __init__(self, comm: FrameworkCommunicator, operator: str, caller: Caller) -> None:
        self._comm, self._operator, self._caller = comm, operator, caller
        self._rank, self._size = comm.rank, comm.size

    def barrier(self) -> Step:
        call, nothing = self._comm.prepare("barrier", self._operator, _BYTE, ()), np.empty(0, _BYTE)
        return lambda: self._comm.run(call, nothing, nothing, self._caller)

    def broadcast(self, tensor: torch.Tensor, root: int) -> Step:
        data = self._buffers([tensor])
        return self._step("broadcast", data, data, root=root)

    def all_reduce(self, tensor: torch.Tensor, op: Any) -> Step:
        if tensor.is_sparse:
            return self._sparse_sum(tensor, op)
        data = self._buffers([tensor])
        return self._reducing("all_reduce", data, data, op)

    def reduce(self, tensor: torch.Tensor, root: int, op: Any) -> Step:
        data = self._buffers([tensor])
        return self._reducing("reduce", data, data if root == self._rank else [], op, root=root)

    def all_gather(self, outputs: Tensors, tensor: torch.Tensor) -> Step:
        data, *out = self._buffers([tensor, *self._one_each("tensor_list", outputs)])
        self._expect(out[self._rank], len(data.array), f"tensor_list[{self._rank}]")
        if len(set(counts := _counts(out))) == 1:
            return self._step("all_gather", [data], out, **_LISTED)
        return self._step("all_gather_v", [data], out, shape=data.array.shape, counts=counts, **_LISTED)

    def all_gather_single(self, output: torch.Tensor, tensor: torch.Tensor) -> Step:
        data, out = self._buffers([tensor, output])
        self._expect(out, self._size * len(data.array), "the output")
        return self._step("all_gather", [data], [out])

    def gather(self, outputs: Tensors, tensor: torch.Tensor, root: int) -> Step:
        data, *out = self._buffers([tensor, *(self._one_each("gather_list", outputs) if root == self._rank else ())])
        for index, buffer in enumerate(out):
            self._expect(buffer, len(data.array), f"gather_list[{index}]")
        return self._step("gather", [data], out, in_pieces=True, root=root)

    def scatter(self, output: torch.Tensor, inputs: Tensors, root: int) -> Step:
        out, *data = self._buffers([output, *(self._one_each("scatter_list", inputs) if root == self._rank else ())])
        expected = tuple(len(out.array) * (rank == root) for rank in range(self._size))
        counts = {"send_counts": _counts(data) or (0,) * self._size, "recv_counts": expected}
        return self._step("all_to_all_v", data, [out], in_pieces=True, variant=f"root {root}", **counts)

    def reduce_scatter(self, output: torch.Tensor, inputs: Tensors, op: Any) -> Step:
        out, *data = self._buffers([output, *self._one_each("input_list", inputs)])
        self._expect(out, len(data[self._rank].array), "the output")
        if len(set(counts := _counts(data))) == 1:
            return self._reducing("reduce_scatter", data, [out], op, shape=(sum(counts),), **_LISTED)
        return self._reducing("reduce_scatter_v", data, [out], op, shape=(sum(counts),), counts=counts, **_LISTED)

    def reduce_scatter_single(self, output: torch.Tensor, tensor: torch.Tensor, op: Any) -> Step:
        data, out = self._buffers([tensor, output])
        self._expect(data, self._size * len(out.array), "the input")
        return self._reducing("reduce_scatter", [data], [out], op, shape=data.array.shape)

    def all_to_all(self, outputs: Tensors, inputs: Tensors) -> Step:
        buffers = self._buffers([*self._one_each("the inputs", inputs), *self._one_each("the outputs", outputs)])
        data, out = buffers[: self._size], buffers[self._size :]
        return self._step("all_to_all_v", data, out, send_counts=_counts(data), recv_counts=_counts(out), **_LISTED)

    def all_to_all_single(
        self, output: torch.Tensor, tensor: torch.Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
    ) -> Step:
        data, out = self._buffers([tensor, output])
        sends, receives = self._split(data, input_rows, "input"), self._split(out, output_rows, "output")
        return self._step("all_to_all_v", [data], [out], send_counts=sends, recv_counts=receives)

    def _step(self, method: str, data: list[Buffer], out: list[Buffer], shape: Any = None, **options: Any) -> Step:
        """One call of `comm`, from the buffers `data` laid end to end to the buffers `out`."""
        dtype = (data or out)[0].dtype
        if shape is None:
            shape = data[0].shape if len(data) == 1 else (sum(_counts(data)),)
        sources, targets = [buffer.array for buffer in data], [buffer.array for buffer in out]
        if dtype.kind == "b" and "reduction" in options:
            dtype = _BYTE
            sources, targets = ([array.view(_BYTE) for array in arrays] for arrays in (sources, targets))
        call = self._comm.prepare(method, self._operator, dtype, shape, **options)
        must_copy = self._overwrites_its_data(method, sources, targets)

        def run() -> None:
            given = [array.copy() for array in sources] if must_copy else sources
            nothing = [np.empty(0, dtype)]
            self._comm.run(call, joined(given or nothing), joined(targets or nothing), self._caller)
            for buffer in out:
                buffer.write_back()

        return run

    def _overwrites_its_data(self, method: str, sources: list[Array], targets: list[Array]) -> bool:
        if method in ("all_reduce", "broadcast") or (method == "reduce" and self._rank < 2):
            return False  # these read each element before they write it
        if not any(np.may_share_memory(source, target) for source in sources for target in targets):
            return False
        if method in ("all_gather", "gather"):
            count = len(sources[0])
            own = joined(targets)[self._rank * count : (self._rank + 1) * count]
            return bool(own.ctypes.data != sources[0].ctypes.data)
        return True

    def _reducing(self, method: str, data: list[Buffer], out: list[Buffer], op: Any, **options: Any) -> Step:
        name, dtype = _name_of(op), data[0].dtype
        if name in _BITWISE and method in ("all_reduce", "reduce"):
            return self._bitwise(name, data[0], out, f"root {options['root']}" if options else "")
        if name not in _REDUCTIONS or (name == "AVG" and dtype.kind == "b"):
            raise UnsupportedError(f'{self._operator}: the back end "ge" has no ReduceOp.{name} for {dtype.name} here')
        reduction, variant = _REDUCTIONS[name], "then divided" if name == "AVG" else ""
        if dtype.kind == "b":
            reduction, variant = "max" if reduction in ("sum", "max") else "min", "of bool"
        options["variant"] = f"{variant} {options.get('variant', '')}".strip()
        step = self._step(method, data, out, reduction=reduction, **options)

        def average() -> None:
            step()
            with torch.inference_mode():
                for buffer in out:
                    buffer.tensor.div_(self._size, rounding_mode="trunc" if dtype.kind in "iu" else None)

        return average if name == "AVG" else step

    def _bitwise(self, name: str, data: Buffer, out: list[Buffer], root: str) -> Step:
        """`comm` has no such reductions, so each rank gets every rank's data."""
        if data.dtype.kind not in "biu":
            raise DTypeError(f"{self._operator}: ReduceOp.{name} takes integers or booleans, not {data.dtype.name}")
        parts = Buffer(self._operator, torch.empty(self._size, len(data.array), dtype=data.tensor.dtype))
        gather = self._step("all_gather", [data], [parts], variant=f"{name.lower()} {root}".strip())

        def run() -> None:
            gather()
            for buffer in out:
                _BITWISE[name].reduce(parts.array.reshape(parts.shape), out=buffer.array)
                buffer.write_back()

        return run

    def _sparse_sum(self, tensor: torch.Tensor, op: Any) -> Step:
        if _name_of(op) != "SUM":
            raise UnsupportedError(f"{self._operator}: sparse tensors take ReduceOp.SUM, not {_name_of(op)}")
        own, variant = tensor.detach().coalesce(), f"of sparse {list(tensor.shape)}"

        def gather(rows: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
            data, out = self._buffers([rows, rows.new_empty(sum(counts), *rows.shape[1:])])
            self._step("all_gather_v", [data], [out], counts=tuple(counts), variant=variant)()
            return out.tensor

        def run() -> None:
            counts = gather(torch.tensor([own._nnz()]), [1] * self._size).tolist()
            indices, values = gather(own.indices().T, counts).T, gather(own.values(), counts)
            total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False).coalesce()
            with torch.no_grad():
                tensor.copy_(total)

        return run

    def _buffers(self, tensors: Tensors) -> list[Buffer]:
        if len(dtypes := {tensor.dtype for tensor in tensors}) > 1:
            raise DTypeError(f"{self._operator}: the tensors must have one dtype, not {sorted(map(str, dtypes))}")
        return [Buffer(self._operator, tensor) for tensor in tensors]

    def _one_each(self, what: str, tensors: Tensors) -> Tensors:
        if len(tensors) != self._size:
            raise InvalidValueError(f"{self._operator}: {what} has {len(tensors)} tensors for {self._size} ranks")
        return tensors

    def _expect(self, buffer: Buffer, count: int, what: str) -> None:
        if len(buffer.array) != count:
            raise ShapeError(f"{self._operator}: {what} is {list(buffer.shape)}, but must have {count} elements")

    def _split(self, buffer: Buffer, rows: Sequence[int], what: str) -> tuple[int, ...]:
        """The elements for each rank, given its rows of axis 0, or no rows for equal parts."""
        total = buffer.shape[0] if buffer.shape else 1
        parts = list(rows) or [total // self._size] * self._size
        if len(parts) != self._size or sum(parts) != total:
            wanted = f"the rows {parts}" if rows else "equal parts"
            raise ShapeError(
                f"{self._operator}: the {what} {list(buffer.shape)} can't be split into {wanted} for {self._size} ranks"
            )
        return tuple(count * math.prod(buffer.shape[1:]) for count in parts)


def _counts(buffers: Sequence[Buffer]) -> tuple[int, ...]:
    return tuple(len(buffer.array) for buffer in buffers)


def _name_of(op: Any) -> str:
    return str(getattr(op, "op", op).name)
