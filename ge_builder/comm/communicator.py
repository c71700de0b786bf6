"""The public collectives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy import asarray, ndarray
from numpy.typing import ArrayLike, DTypeLike

from ge_builder._arrays import Array
from ge_builder.comm.calls import PreparedCall
from ge_builder.comm.endpoint import Endpoint
from ge_builder.error import ArgumentTypeError, CommError, DTypeError, InvalidValueError, ShapeError
from ge_builder.exchange.groups import vet_group
from ge_builder.exchange.request import Origin, Request
from ge_builder.exchange.signature import WORLD_GROUP

Counts = Sequence[int] | Array

_PARAMETERS: dict[str, tuple[str, ...]] = {
    "all_reduce": ("reduction",),
    "all_gather_v": ("counts", "displacements"),
    "reduce_scatter": ("reduction",),
    "reduce_scatter_v": ("counts", "displacements", "reduction"),
    "broadcast": ("root",),
    "reduce": ("root", "reduction"),
    "gather": ("root",),
    "all_to_all_v": ("send_counts", "send_displacements", "recv_counts", "recv_displacements"),
    "all_to_all_vc": ("count_matrix",),
    "send": ("dest", "tag"),
    "receive": ("shape", "dtype", "source", "tag"),
}
"""The names of each method's arguments besides its arrays. A repeated call never needs them."""
_CALLS_KEPT = 512
NO_DATA = np.empty(0, np.uint8)


@dataclass(eq=False)
class Lease:
    """One claim on the process's endpoint, which a world's communicator and those of its groups share."""

    endpoint: Endpoint
    release: Callable[[], None]
    released: bool = False
    groups: dict[str, Communicator] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.earlier_runs = self.endpoint.abandoned


_leases: list[Lease] = []
"""The open leases. Through them, graphs find the groups that the program makes on `world()`."""


class Communicator:
    """A group of ranks, as one of them sees it. Get one from `world()` or `group()`.

    Every rank of the group makes the same calls in the same order, and a call returns once all have come to it. Roots,
    peers and the positions in lists of counts are ranks within the group. A result is a new array, or `out`, which has
    the result's shape and dtype and may be `x` itself.
    """

    def __init__(self, lease: Lease, name: str = WORLD_GROUP, ranks: tuple[int, ...] | None = None) -> None:
        self._lease, self._endpoint = lease, lease.endpoint
        self._group = lease.endpoint.group(name, ranks or tuple(range(len(lease.endpoint.table))))
        self._is_member = self._endpoint.rank in self._group.ranks
        self._is_shut = False
        if not lease.groups:
            _leases.append(lease)
        lease.groups[name] = self

    @property
    def name(self) -> str:
        return self._group.name

    @property
    def ranks(self) -> tuple[int, ...]:
        """The world ranks of the group, in its order."""
        return self._group.ranks

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def rank(self) -> int:
        """This process's position in `ranks`."""
        if not self._is_member:
            raise InvalidValueError(f'rank {self._endpoint.rank} is not in group "{self.name}", {list(self.ranks)}')
        return self.ranks.index(self._endpoint.rank)

    def group(self, name: str, ranks: Iterable[int]) -> Communicator:
        """The group of these world ranks. This communicates nothing, and only the members need to call it."""
        members = vet_group(name, ranks, len(self._endpoint.table))
        known = self._open_group(name)
        if known and known.ranks != members:
            raise InvalidValueError(f'group "{name}" has ranks {list(known.ranks)} already, not {list(members)}')
        return known if known and known._lease is self._lease else type(self)(self._lease, name, members)

    def all_reduce(self, x: ArrayLike, reduction: str = "sum", out: Array | None = None) -> Array:
        """The "sum", "prod", "max" or "min" of every rank's `x`, element by element."""
        return self._call("all_reduce", asarray(x), (reduction,), out)

    def all_gather(self, x: ArrayLike, out: Array | None = None) -> Array:
        """Every rank's `x`, joined on axis 0."""
        return self._call("all_gather", asarray(x), (), out)

    def all_gather_v(
        self, x: ArrayLike, counts: Counts, displacements: Counts | None = None, out: Array | None = None
    ) -> Array:
        """Rank j's `counts[j]` rows, from row `displacements[j]` of the result on. Gaps are zero."""
        return self._call("all_gather_v", asarray(x), (counts, displacements), out)

    def reduce_scatter(self, x: ArrayLike, reduction: str = "sum", out: Array | None = None) -> Array:
        """This rank's block of the reduction, whose axis 0 is cut into `size` equal ones."""
        return self._call("reduce_scatter", asarray(x), (reduction,), out)

    def reduce_scatter_v(
        self,
        x: ArrayLike,
        counts: Counts,
        displacements: Counts | None = None,
        reduction: str = "sum",
        out: Array | None = None,
    ) -> Array:
        """On rank j, the reduction of the `counts[j]` rows from row `displacements[j]` on."""
        return self._call("reduce_scatter_v", asarray(x), (counts, displacements, reduction), out)

    def broadcast(self, x: ArrayLike, root: int, out: Array | None = None) -> Array:
        """The root's `x`. On the other ranks `x` only gives the shape and dtype."""
        return self._call("broadcast", asarray(x), (root,), out)

    def reduce(self, x: ArrayLike, root: int, reduction: str = "sum", out: Array | None = None) -> Array:
        """Like `all_reduce` on the root, and zeros on the other ranks."""
        return self._call("reduce", asarray(x), (root, reduction), out)

    def gather(self, x: ArrayLike, root: int, out: Array | None = None) -> Array:
        """Like `all_gather` on the root, and zeros on the other ranks."""
        return self._call("gather", asarray(x), (root,), out)

    def all_to_all(self, x: ArrayLike, out: Array | None = None) -> Array:
        """Cut flattened `x` into `size` equal blocks; block j of the result is rank j's block for this rank."""
        return self._call("all_to_all", asarray(x), (), out)

    def all_to_all_v(
        self,
        x: ArrayLike,
        send_counts: Counts,
        send_displacements: Counts | None,
        recv_counts: Counts,
        recv_displacements: Counts | None,
        out: Array | None = None,
    ) -> Array:
        """Exchange blocks of any size, counted in elements of flattened `x`. The result is flat, and gaps are zero."""
        arguments = send_counts, send_displacements, recv_counts, recv_displacements
        return self._call("all_to_all_v", asarray(x), arguments, out)

    def all_to_all_vc(self, x: ArrayLike, count_matrix: ArrayLike, out: Array | None = None) -> Array:
        """Like `all_to_all_v` with packed blocks: `count_matrix[i][j]` elements go from rank i to rank j."""
        return self._call("all_to_all_vc", asarray(x), (count_matrix,), out)

    def send(self, x: ArrayLike, dest: int, tag: int = 0) -> None:
        """Send `x`. This returns only when `dest` receives it, however small it is."""
        self._call("send", asarray(x), (dest, tag), None)

    def receive(
        self, shape: int | Sequence[int], dtype: DTypeLike, source: int, tag: int = 0, out: Array | None = None
    ) -> Array:
        """What `source` sends with this tag."""
        return self._call("receive", None, (shape, dtype, source, tag), out)

    def barrier(self) -> None:
        """Wait until every rank has come here."""
        self._call("barrier", None, (), None)

    def close(self) -> None:
        """Stop using this group. Closing the world leaves the job, once `ge_finalize` has left it too."""
        self._is_shut = True
        if self.name == WORLD_GROUP and not self._lease.released:
            self._lease.released = True
            _leases.remove(self._lease)
            self._lease.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        place = f"rank {self.rank} of {self.size}" if self._is_member else f"{self.size} other ranks"
        return f'<Communicator "{self.name}": {place}>'

    @property
    def _closed(self) -> bool:
        return self._is_shut or self._lease.released

    def _closed_error(self, method: str) -> CommError:
        return CommError(f'{method}: the communicator of group "{self.name}" is closed')

    def _open_group(self, name: str) -> Communicator | None:
        for lease in (self._lease, *_leases):
            if lease.endpoint is self._endpoint and (known := lease.groups.get(name)) and not known._is_shut:
                return known
        return None

    def _call(
        self,
        method: str,
        data: Array | None,
        arguments: tuple[Any, ...],
        out: Array | None,
        request: Request | None = None,
    ) -> Array:
        """Run a call on arrays, or a graph's `request`, for which `arguments` is only a key in the cache of calls."""
        try:
            if self._is_shut or self._lease.released:
                raise self._closed_error(method)
            key = (method, arguments) if data is None else (method, arguments, data.dtype, data.shape)
            try:
                call = self._group.ready[key]
            except (KeyError, TypeError):
                call = self._prepare(request or self._request(method, data, arguments), key)
            if data is None:
                data = np.empty(0, call.dtype)
            if out is not None:
                is_plain = type(out) is ndarray and out.flags.carray
                if not (is_plain and out.dtype is call.dtype and out.shape == call.shape):
                    _vet_out(out, call)
                elif call.is_staged:
                    self._endpoint.run(call, data, out)
                    return out
                if is_plain and ((out is data and method == "all_reduce") or not np.may_share_memory(data, out)):
                    if call.route.has_gaps:
                        out.fill(0)
                    self._endpoint.run(call, data, out)
                    return out
            result = (np.zeros if call.route.has_gaps else np.empty)(call.shape, call.dtype)
            if not self._endpoint.run(call, data, result):
                return NO_DATA
            if out is None:
                return result
            out[...] = result
            return out
        except (KeyboardInterrupt, SystemExit) as error:
            # If the program catches it and goes on, its next call would pair with the one that the others are in.
            if request is None and self.size > 1:
                self._endpoint.interrupted(method, self.name, error)
            raise

    def _request(self, method: str, data: Array | None, arguments: tuple[Any, ...]) -> Request:
        options = dict(zip(_PARAMETERS.get(method, ()), arguments, strict=True))
        return Request(method, self.name, Origin(method, ""), data, options)

    def _prepare(self, request: Request, key: Hashable) -> PreparedCall:
        for option, value in request.options.items():
            if value is None and "count" in option:
                raise ArgumentTypeError(f"{request.origin.operator}: {option} takes a list of integers, not None")
        call = PreparedCall(request, self._group, self.ranks[self.rank], self._endpoint.abandoned)
        ready = self._group.ready
        if len(ready) >= _CALLS_KEPT:
            ready.clear()
        with contextlib.suppress(TypeError):  # a list of counts can change, and is no key
            ready[key] = call
        return call


def _vet_out(out: object, call: PreparedCall) -> None:
    """Raise unless `out` can take the call's result."""
    name, wanted = call.signature.operator, f"{call.dtype.name}{list(call.shape)}"
    if not isinstance(out, ndarray):
        raise ArgumentTypeError(f"{name}: out takes a NumPy array, not {type(out).__name__}")
    if out.shape != call.shape or out.dtype != call.dtype:
        kind = ShapeError if out.dtype == call.dtype else DTypeError
        raise kind(f"{name}: out is {out.dtype}{list(out.shape)}, but the result is {wanted}")
    if not out.flags.writeable:
        raise InvalidValueError(f"{name}: out is read-only")
