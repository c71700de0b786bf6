"""The base classes of the operators that communicate."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeAlias

from ge_builder._source import warn
from ge_builder.error import DTypeError, OperatorError, PortabilityWarning
from ge_builder.exchange.request import Origin, Request
from ge_builder.ir import Array, Attr, TensorType
from ge_builder.ir.dtypes import dtype_name
from ge_builder.ops import declare as d
from ge_builder.ops.base import EXPANDED_FROM, Op

Exchange: TypeAlias = Generator[Request, Any, Any]

REDUCIBLE = d.SIGNED | {d.FLOAT, d.FLOAT16}
MOVABLE = d.INTEGER | {d.FLOAT, d.FLOAT16, d.DOUBLE}
GROUP, REDUCTION = Attr("group", d.String), Attr("reduction", d.String)
ROOT_RANK, RANK_SIZE = Attr("root_rank", d.Int), Attr("rank_size", d.Int)
FUSION, FUSION_ID = Attr("fusion", d.Int, 0), Attr("fusion_id", d.Int, -1)
REDUCTIONS = ("sum", "prod", "max", "min")

GROUP_SIZE, GROUP_RANK, BOARD_SIZES = "_group_size", "_group_rank", "_board_sizes"
"""On a collective that `expand` made: the whole operator's `stated_size`, `stated_rank` and `board_sizes`."""

_LONGEST_GROUP_NAME = 127
_LAST_FUSION_ID = 0x7FFFFFFF
_RANK_ATTRS = ("root_rank", "dest_rank", "src_rank", "rank")
_SUMMABLE = d.REAL_NUMBER


class Place(NamedTuple):
    """A process's rank within a group, and the group's size."""

    rank: int
    size: int


PlaceIn: TypeAlias = Callable[[str], Place]
"""Finds a rank's place in the group of a name, or raises an `OperatorError`."""


class Collective(Op):
    """A call of one method of the communicator of `group`."""

    method: ClassVar[str]
    arguments: ClassVar[Mapping[str, str]] = {}
    """The method's keyword arguments, each with the attribute that gives it."""
    also_on_boards = frozenset({d.BF16, d.BOOL})
    any_dtype = True

    size_attr: ClassVar[str] = "rank_size"
    rank_attr: ClassVar[str] = "rank"
    """The attributes, if the operator has them, that state the group's size and this rank's place in it."""
    board_sizes: ClassVar[Sequence[int]] = ()
    """The sizes of group that the boards take; empty for any."""

    place: Place
    """Set during `communicate`."""

    @property
    def stated_size(self) -> int:
        """The size of the group that the call was written for, or 0."""
        own = getattr(self, self.size_attr) if self.size_attr in self.proto.attr else 0
        return int(own or self.node.attrs.get(GROUP_SIZE, 0))

    @property
    def stated_rank(self) -> int | None:
        rank: int | None = self.node.attrs.get(self.rank_attr, self.node.attrs.get(GROUP_RANK))
        return rank

    @property
    def has_effect(self) -> bool:
        return True

    @cached_property
    def origin(self) -> Origin:
        node = self.node
        fused = EXPANDED_FROM in node.attrs or self.expand is not None
        return Origin(node.attrs.get(EXPANDED_FROM, node.op_type), str(node.source or node.name), fused)

    def check_attrs(self) -> None:
        if not self.group:
            raise OperatorError('group must not be empty; all ranks are "hccl_world_group"')
        for name in _RANK_ATTRS:
            if name in self.proto.attr and getattr(self, name) < 0:
                raise OperatorError(f"{name}={getattr(self, name)} is negative; a group's ranks count from 0")
        if self.size_attr in self.proto.attr:
            may_be_open = not self.proto.attr[self.size_attr].required or EXPANDED_FROM in self.node.attrs
            if (size := getattr(self, self.size_attr)) < (0 if may_be_open else 1):
                raise OperatorError(f"{self.size_attr}={size} must be the number of ranks in the group")
        if "fusion" in self.proto.attr:
            self.check_fusion()

    def check_fusion(self) -> None:
        valid = sorted({0, self.proto.attr["fusion"].default, 2})
        if self.fusion not in valid:
            raise OperatorError(f"fusion={self.fusion} is not valid; use one of {', '.join(map(str, valid))}")
        if self.fusion == 1 and self.fusion_id != -1:
            raise OperatorError(f"fusion=1 needs fusion_id=-1, not {self.fusion_id}; to merge by id, pass fusion=2")
        if self.fusion == 2 and not 0 <= self.fusion_id <= _LAST_FUSION_ID:
            raise OperatorError(f"fusion=2 needs a fusion_id from 0 to {_LAST_FUSION_ID}, not {self.fusion_id}")

    def limits(self, *operands: Any) -> Iterator[str]:
        if (length := len(self.group.encode(errors="replace"))) > _LONGEST_GROUP_NAME:
            yield f"the group's name has {length} bytes, and HCCL takes {_LONGEST_GROUP_NAME}"

    def require_fit(self, place: Place, *operands: Any) -> None:
        """Raise an `OperatorError` if the call, with operands of these types, does not suit this place in its group."""
        attrs = self.proto.attr
        if self.stated_size not in (0, place.size):
            stated = f"{self.size_attr}=" if self.size_attr in attrs else f"{self.origin.operator} states the size "
            raise OperatorError(f"{stated}{self.stated_size}, but {self.group_of(place)}")
        if self.stated_rank not in (None, place.rank):
            stated = f"{self.rank_attr}=" if self.rank_attr in attrs else f"{self.origin.operator} states the rank "
            raise OperatorError(f'{stated}{self.stated_rank}, but this is rank {place.rank} of group "{self.group}"')
        for name in _RANK_ATTRS:
            if name in attrs and getattr(self, name) >= place.size:
                raise OperatorError(
                    f"{name}={getattr(self, name)}, but {self.group_of(place)}; it counts within the group, from 0"
                )

    def size_limits(self, size: int) -> Iterator[str]:
        taken = self.board_sizes or self.node.attrs.get(BOARD_SIZES, ())
        if taken and size not in taken:
            listed = ", ".join(map(str, taken if len(taken) < 6 else (*taken[:2], "...", taken[-1])))
            yield f"the group's size is {size}, and the boards take {listed}"

    def warn_in_place(self, types: Sequence[TensorType | None]) -> None:
        """Give the warnings that need `place` or the real operands, each once."""
        self.warn_of_unspecified(types)
        for phrase in self.size_limits(self.place.size):
            self.node.attrs.pop(BOARD_SIZES, None)
            warn(
                f"{self.origin.operator} runs on the CPU, but a board may refuse it: {phrase}",
                PortabilityWarning,
                self.node.source,
            )

    def off_root(self, *operands: Any) -> Mapping[int, str]:
        """The `unspecified` hook of a collective that only its root gets a result from."""
        is_off_root = hasattr(self, "place") and self.place.rank != self.root_rank
        return {0: "y on a rank other than root_rank"} if is_off_root else {}

    def group_of(self, place: Place) -> str:
        return f'group "{self.group}" has {place.size} rank{"s" * (place.size != 1)}'

    def payloads(self, *operands: Any) -> Sequence[TensorType]:
        """The type of the tensor in each call of the method."""
        return operands[:1]

    def options(self, *operands: Any) -> dict[str, Any]:
        """The method's keyword arguments, given the operands' types; None for one that they leave unknown."""
        return {name: getattr(self, attr) for name, attr in self.arguments.items()}

    def requests(self, *operands: Any) -> list[Request]:
        """One per output, given the operands' arrays."""
        options = self.options(*(None if x is None else TensorType.of(x) for x in operands))
        return [self.request(operands[0], options)]

    def request(self, data: Array | None, options: dict[str, Any]) -> Request:
        return Request(self.method, self.group, self.origin, data, options)

    def communicate(self, *operands: Any) -> Exchange:
        results = []
        for request in self.requests(*operands):
            results.append((yield request))
        return results[: len(self.node.outputs)]


class Reducing(Collective):
    choices = {"reduction": REDUCTIONS}
    arguments = {"reduction": "reduction"}
    also_on_boards = frozenset({d.BF16})
    notes = ("`prod` on int16 or bfloat16 warns: current chips lack it.",)

    def require_reducible(self, x: TensorType) -> TensorType:
        if x.typed and x.dtype not in _SUMMABLE:
            raise DTypeError(f"x {x} can't be reduced; convert it to an integer or floating-point dtype with Cast")
        return x

    def limits(self, x: TensorType, *others: Any) -> Iterator[str]:
        yield from super().limits()
        if self.reduction == "prod" and x.dtype in (d.INT16, d.BF16):
            yield f'current chips have no "prod" for {dtype_name(x.dtype)}'
