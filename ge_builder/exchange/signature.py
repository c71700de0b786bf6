"""A call's signature: the fields by which it is matched with the other ranks' calls, and shown in messages."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ge_builder.error import ArgumentTypeError, DTypeError, InvalidValueError, OutOfRangeError, ShapeError
from ge_builder.exchange.reduction import name_of, vet_reduction
from ge_builder.exchange.request import Origin, Request

WORLD_GROUP = "hccl_world_group"
REDUCING = frozenset({"all_reduce", "reduce", "reduce_scatter", "reduce_scatter_v"})
TRANSFERS = frozenset({"send", "receive"})
_ROOTED = frozenset({"broadcast", "reduce", "gather"})

Counts = tuple[int, ...]


class Signature(NamedTuple):
    """One rank's description of one call. `None` is a value not known before the run. Ranks count in the group."""

    method: str
    group: str
    operator: str
    source: str
    fused: bool
    dtype: str | None = ""
    shape: tuple[int, ...] | None = ()
    count: int | None = 0  # type: ignore[assignment]  # hides tuple.count
    """Elements in the data; in one row for the V forms of gather and scatter; 0 for those of all-to-all."""
    reduction: str = ""
    root: int = -1
    """The root, or the other end of a send or receive."""
    tag: int = 0
    counts: Counts | None = ()
    """Rows per rank, elements sent to each rank, or the count matrix row by row."""
    displacements: Counts = ()
    recv_counts: Counts | None = ()
    recv_displacements: Counts = ()
    fusion: str = ""
    """Compared and shown as it is: how a graph merges the call, or which of a framework's calls this one is part of."""

    @classmethod
    def from_json(cls, fields: list[Any]) -> Signature:
        """The signature whose fields went through JSON, which turns tuples into lists."""
        return cls._make(tuple(value) if isinstance(value, list) else value for value in fields)

    def __str__(self) -> str:
        return "  ".join(filter(None, self.cells()))

    def cells(self) -> tuple[str, str, str, str]:
        """The columns of a message: operator, settings, data and source."""
        settings = [self.reduction, self.fusion]
        if self.method in _ROOTED:
            settings.append(f"root {self.root}")
        elif self.method in TRANSFERS:
            settings.append(f"{'to' if self.method == 'send' else 'from'} {self.root} tag {self.tag}")
        if self.counts:
            settings.append(f"{'sends' if self.method == 'all_to_all_v' else 'counts'} {_shorten(self.counts)}")
        if self.recv_counts:
            settings.append(f"expects {_shorten(self.recv_counts)}")
        sizes = "?" if self.shape is None else ",".join(map(str, self.shape))
        data = "" if self.method == "barrier" else f"{self.dtype or '?'}[{sizes}]"
        return self.operator, " ".join(filter(None, settings)), data, self.source


def signature_of(request: Request, rank: int, size: int) -> Signature:
    """Validate the request of `rank` in a group of `size` ranks, and give its signature."""
    method, group, origin, data, options = request.method, request.group, request.origin, request.data, request.options
    if data is not None:
        return sign(method, group, origin, data.dtype, data.shape, options, rank, size)
    if method == "receive":
        shape = options["shape"]
        shape = _counts(origin.operator, "shape", shape if np.ndim(shape) else [shape], None)
        return sign(method, group, origin, np.dtype(options["dtype"]), shape, options, rank, size)
    return Signature(method, group, *origin)


def sign(
    method: str,
    group: str,
    origin: Origin,
    dtype: np.dtype[Any] | None,
    shape: tuple[int, ...] | None,
    options: Mapping[str, Any],
    rank: int,
    size: int,
) -> Signature:
    """Like `signature_of`, from types alone. The dtype, the shape, a size (-1) or counts (None) may be unknown."""
    name = origin.operator
    if dtype is not None and (dtype.kind in "OSUTMm" or dtype.type is np.void or dtype.names or not dtype.isnative):
        raise DTypeError(f"{name}: can't carry {dtype}; use numbers or booleans in this machine's byte order")
    call = Signature(method, group, *origin, None if dtype is None else name_of(dtype), shape, _product(shape))
    if "variant" in options:
        call = call._replace(fusion=options["variant"])
    if method in REDUCING:
        call = call._replace(reduction=vet_reduction(name, options.get("reduction", "sum"), dtype))
    if method in _ROOTED:
        return call._replace(root=_member(call, "root", options["root"], size))
    if method in TRANSFERS:
        key = "dest" if method == "send" else "source"
        peer = _member(call, key, options[key], size)
        if peer == rank:
            raise InvalidValueError(f"{name}: {key} {peer} is this rank itself, so the call could never complete")
        return call._replace(root=peer, tag=_integer(name, "tag", options.get("tag", 0)))
    if method == "reduce_scatter" and shape is not None and (not shape or max(shape[0], 0) % size):
        raise ShapeError(f"{name}: axis 0 of {call.cells()[2]} can't be cut into {size} equal blocks")
    if method == "all_to_all" and call.count is not None and call.count % size:
        raise ShapeError(f"{name}: {call.cells()[2]} can't be cut into {size} equal blocks")
    if method in ("all_gather_v", "reduce_scatter_v"):
        return _with_rows(call, options, rank, size)
    if method == "all_to_all_v":
        return _with_pairs(call, options, size)
    if method == "all_to_all_vc":
        return _with_matrix(call, options["count_matrix"], rank, size)
    return call


def packed(counts: Counts) -> Counts:
    """The displacements of blocks that follow each other."""
    return tuple(itertools.accumulate(counts[:-1], initial=0))


def extent(counts: Counts, displacements: Counts) -> int:
    """The length of the shortest array that holds these blocks."""
    return max(start + count for start, count in zip(displacements, counts, strict=True))


def _with_rows(call: Signature, options: Mapping[str, Any], rank: int, size: int) -> Signature:
    if call.shape == ():
        raise ShapeError(f"{call.operator}: counts are rows of axis 0, and a scalar has none")
    counts, displacements = _blocks(call, options, "", size)
    rows = -1 if call.shape is None else call.shape[0]
    if counts is not None and call.method == "all_gather_v":
        _refuse_overlap(call, counts, displacements)
        if rows not in (-1, counts[rank]):
            raise ShapeError(f"{call.operator}: counts[{rank}] is {counts[rank]}, but rank {rank} gives {rows} rows")
    elif counts is not None:
        _refuse_overrun(call, counts, displacements, rows, "rows")
    row = None if call.shape is None else _product(call.shape[1:])
    return call._replace(count=row, counts=counts, displacements=displacements)


def _with_pairs(call: Signature, options: Mapping[str, Any], size: int) -> Signature:
    counts, displacements = _blocks(call, options, "send_", size)
    recv_counts, recv_displacements = _blocks(call, options, "recv_", size)
    if counts is not None and call.count is not None:
        _refuse_overrun(call, counts, displacements, call.count, "elements")
    if recv_counts is not None:
        _refuse_overlap(call, recv_counts, recv_displacements)
    return call._replace(
        count=0,
        counts=counts,
        displacements=displacements,
        recv_counts=recv_counts,
        recv_displacements=recv_displacements,
    )


def _with_matrix(call: Signature, matrix: Any, rank: int, size: int) -> Signature:
    if matrix is None:
        return call._replace(count=0, counts=None)
    cells = np.asarray(matrix, dtype=object)
    if cells.shape not in ((size, size), (size * size,)):
        raise ShapeError(f"{call.operator}: count_matrix has shape {list(cells.shape)}, not [{size}, {size}]")
    counts = _counts(call.operator, "count_matrix", cells.reshape(-1), None)
    mine = counts[rank * size : (rank + 1) * size]
    if call.count is not None:
        _refuse_overrun(call, mine, packed(mine), call.count, "elements")
    return call._replace(count=0, counts=counts)


def _blocks(call: Signature, options: Mapping[str, Any], prefix: str, size: int) -> tuple[Counts | None, Counts]:
    if options[f"{prefix}counts"] is None:
        return None, ()
    counts = _counts(call.operator, f"{prefix}counts", options[f"{prefix}counts"], size)
    given = options.get(f"{prefix}displacements")
    return counts, packed(counts) if given is None else _counts(call.operator, f"{prefix}displacements", given, size)


def _refuse_overrun(call: Signature, counts: Counts, displacements: Counts, available: int, unit: str) -> None:
    for peer, (start, count) in enumerate(zip(displacements, counts, strict=True)):
        if count and 0 <= available < start + count:
            raise OutOfRangeError(
                f"{call.operator}: the block for rank {peer} is {unit} {start} to {start + count - 1}, "
                f"but {call.cells()[2]} has {available}"
            )


def _refuse_overlap(call: Signature, counts: Counts, displacements: Counts) -> None:
    blocks = sorted((displacements[peer], count, peer) for peer, count in enumerate(counts) if count)
    for (start, count, first), (following, _, second) in itertools.pairwise(blocks):
        if start + count > following:
            raise InvalidValueError(
                f"{call.operator}: the blocks of ranks {first} and {second} overlap in the result "
                f"(counts {_shorten(counts)}, displacements {_shorten(displacements)})"
            )


def _integer(name: str, key: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{name}: {key} takes integers, not {value!r}") from None


def _member(call: Signature, key: str, value: Any, size: int) -> int:
    rank = _integer(call.operator, key, value)
    if not 0 <= rank < size:
        raise OutOfRangeError(f'{call.operator}: {key} is {rank}, but group "{call.group}" has ranks 0 to {size - 1}')
    return rank


def _counts(name: str, key: str, values: Any, size: int | None) -> Counts:
    if not np.iterable(values):
        raise ArgumentTypeError(f"{name}: {key} takes a list of integers, not {values!r}")
    counts = tuple(_integer(name, key, value) for value in values)
    if size is not None and len(counts) != size:
        raise InvalidValueError(f"{name}: {key} has {len(counts)} entries, but the group has {size} ranks")
    if min(counts, default=0) < 0:
        raise InvalidValueError(f"{name}: {key} {_shorten(counts)} has a negative entry")
    return counts


def _product(shape: tuple[int, ...] | None) -> int | None:
    return None if shape is None or min(shape, default=0) < 0 else math.prod(shape)


def _shorten(counts: Counts) -> str:
    return f"[{','.join(map(str, counts[:64]))}{',...' if len(counts) > 64 else ''}]"
