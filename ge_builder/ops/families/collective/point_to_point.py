"""From one rank to another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ge_builder.error import OperatorError, ShapeError
from ge_builder.exchange.request import Request
from ge_builder.ir import Attr, Proto, TensorType
from ge_builder.ir.dtypes import to_numpy
from ge_builder.ops import declare as d
from ge_builder.ops.declare import Input, Output
from ge_builder.ops.families.collective.base import GROUP, MOVABLE, Collective, Place
from ge_builder.ops.inference.rules import dtype_attr

_TAG = Attr("sr_tag", d.Int)


class _Paired(Collective):
    def require_peer(self, place: Place, name: str) -> None:
        super().require_fit(place)
        if getattr(self, name) == place.rank:
            raise OperatorError(f'{name}={place.rank} is this rank itself in group "{self.group}"; name another')


class HcomSend(_Paired):
    """Hand x to the HcomReceive of the same `group` and `sr_tag` on `dest_rank`, and wait until it is taken.

    It has no output: tie the returned handle to one with `add_control_dependency`, or a board may prune it.
    """

    proto = Proto([Input("x", MOVABLE)], [], [GROUP, _TAG, Attr("dest_rank", d.Int)])
    method = "send"
    arguments = {"dest": "dest_rank", "tag": "sr_tag"}
    any_rank = True

    def infer(self, x: TensorType) -> None:
        return None

    def require_fit(self, place: Place, x: TensorType) -> None:
        self.require_peer(place, "dest_rank")


class HcomReceive(_Paired):
    """y = the tensor of the HcomSend of the same `group` and `sr_tag` on `src_rank`, of this `shape` and `dtype`."""

    proto = Proto(
        [],
        [Output("y", MOVABLE)],
        [GROUP, _TAG, Attr("src_rank", d.Int), Attr("shape", d.ListInt), Attr("dtype", d.Type)],
    )
    method = "receive"
    arguments = {"source": "src_rank", "tag": "sr_tag"}
    notes = ("A size of 0 warns: the boards need every size above 0.",)

    def infer(self) -> TensorType:
        if min(self.shape, default=0) < 0:
            raise ShapeError(f"shape {self.shape} must have no unknown size; send the sizes first if they vary")
        return TensorType(dtype_attr("dtype", self.dtype), tuple(self.shape))

    def limits(self, *operands: Any) -> Iterator[str]:
        yield from super().limits()
        if 0 in self.shape:
            yield f"shape {self.shape} is empty, and the boards need every size above 0"

    def require_fit(self, place: Place) -> None:
        self.require_peer(place, "src_rank")

    def payloads(self) -> Sequence[TensorType]:
        return [self.infer()]

    def requests(self) -> list[Request]:
        return [self.request(None, {"shape": tuple(self.shape), "dtype": to_numpy(self.dtype), **self.options()})]
