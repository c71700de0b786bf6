"""Hold one rank's calls against their groups, and give each the signature that other ranks' must match."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from ge_builder.analysis.cross_rank.report import Findings
from ge_builder.analysis.cross_rank.sites import LOOP_BODY, Path, Site
from ge_builder.error import GeError
from ge_builder.exchange.layout import Members, absence_from
from ge_builder.exchange.signature import TRANSFERS, Signature, sign
from ge_builder.ir import TensorType, sizes
from ge_builder.ir.dtypes import COMPUTABLE, dtype_name, to_numpy
from ge_builder.ops.families.collective.base import Collective, Place

_ALIKE_ON_ALL_RANKS = {"all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce", "gather", "all_to_all"}


class Step(NamedTuple):
    call: Signature
    path: Path
    has_source: bool = False
    comparable: bool = True
    """False for a collective that is already reported; it only keeps its place in the order."""
    scope: str = ""


class Signer:
    """Turns a rank's calls into steps. `assumed` names the groups whose members were inferred from the graphs."""

    def __init__(self, groups: Members, assumed: Collection[str], findings: Findings) -> None:
        self._groups, self._assumed, self._findings = groups, assumed, findings
        self._signed: dict[Hashable, list[Signature]] = {}
        self._positions = {name: {rank: k for k, rank in enumerate(ranks)} for name, ranks in groups.items()}

    def steps(self, rank: int, sites: Sequence[Site]) -> Iterator[Step]:
        for site in sites:
            op = site.op
            position = self._positions.get(op.group, {}).get(rank)
            if position is None:
                self._misfit(rank, site, absence_from(op.group, rank, self._groups, "add it to the groups"))
                continue
            place = Place(position, len(self._groups[op.group]))
            try:
                calls = self._calls(site, place)
            except GeError as error:
                self._misfit(rank, site, str(error).removeprefix(f"{op.origin.operator}: "))
                if op.method not in TRANSFERS:
                    unknown = Signature(op.method, op.group, *op.origin, None, None, None)
                    yield from [Step(unknown, site.path, comparable=False)] * max(1, _tensor_count(op))
                continue
            for call in calls:
                if gaps := _gaps(call):
                    text = f"{_place_of(op)} has {gaps}"
                    self._findings.add_on(rank, "not_compared", text, op.group)
                yield Step(call, site.path, op.node.source is not None, scope=op.node.scope)

    def _calls(self, site: Site, place: Place) -> list[Signature]:
        """The signatures of a call. Most calls are the same on every rank, so those are worked out once."""
        op = site.op
        if op.method in _ALIKE_ON_ALL_RANKS and op.stated_rank is None:
            attrs = [getattr(op, name) for name in op.proto.attr]
            key = (op.origin, op.method, place.size, *site.operands, repr(attrs), *_unknown_sizes(site))
            return self._signed.get(key) or self._signed.setdefault(key, _signatures(site, place))
        return _signatures(site, place)

    def _misfit(self, rank: int, site: Site, fault: str) -> None:
        op, text = site.op, f"{_place_of(site.op)}: {fault}"
        branches = [label for label in site.path if label != LOOP_BODY]
        # One graph may serve every rank, and leave it to the data who sends and who takes part.
        if branches and (op.method in (*TRANSFERS, "all_to_all_vc") or rank not in self._positions.get(op.group, ())):
            text = f"{text}; this is a fault only if the rank takes {branches[-1]}"
            self._findings.add_on(rank, "not_compared", text, op.group)
        elif op.group in self._assumed:
            self._findings.add_on(
                rank, "misfit", f"{text} (its members are taken to be the ranks that use it)", op.group
            )
        else:
            self._findings.add_on(rank, "misfit", text, op.group)


def _unknown_sizes(site: Site) -> list[Hashable]:
    """Types are equal whatever their sizes that vary, so a key needs these too."""
    return [sizes.number_of(n) for x in site.op.node.inputs if x and -1 in x.type.shape for n in x.type.shape]


def _place_of(op: Collective) -> str:
    return f"{op.origin.operator} at {op.origin.source}"


def _tensor_count(op: Collective) -> int:
    return len(op.node.outputs) if op.proto.has_dynamic_output else 1


def _signatures(site: Site, place: Place) -> list[Signature]:
    site.op.require_fit(place, *site.operands)
    return [_sign(site.op, x, site, place) for x in site.op.payloads(*site.operands)]


def _sign(op: Collective, x: TensorType, site: Site, place: Place) -> Signature:
    options = op.options(*site.operands)
    shape = x.shape if x.ranked else None
    if shape == () and op.method in ("all_gather", "gather"):
        shape = (1,)
    elif shape and op.method == "all_gather_v":
        rows = -1 if options["counts"] is None else options["counts"][place.rank]
        shape = (rows, *shape[1:])
    dtype = to_numpy(x.dtype) if x.dtype in COMPUTABLE else None
    call = sign(op.method, op.group, op.origin, dtype, shape, options, *place)
    return call._replace(dtype=dtype_name(x.dtype) if x.typed else None, fusion=_fusion_of(op))


def _fusion_of(op: Collective) -> str:
    """The fusion attributes as text, or nothing for their defaults, which keeps the usual message short."""
    if op.origin.fused or "fusion" not in op.proto.attr or op.fusion == op.proto.attr["fusion"].default:
        return ""
    return f"fusion=2 fusion_id={op.fusion_id}" if op.fusion == 2 else f"fusion={op.fusion}"


def _gaps(call: Signature) -> str:
    unknown = {
        "an unknown dtype": call.dtype is None,
        "an unknown shape": call.shape is None,
        "sizes that vary (-1; the others were compared)": not all(map(sizes.is_expressed, call.shape or ())),
        "unknown counts": call.counts is None or call.recv_counts is None,
    }
    return " and ".join(name for name, missing in unknown.items() if missing)
