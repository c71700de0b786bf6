"""The index rule of attention.

The factors are the batch b, the key heads g, the query heads r that share one, the queries s, and the elements d of a
head of the key, e of the value and p of the rotary part. The keys' positions always stay whole.
"""

from __future__ import annotations

from collections.abc import Mapping

from ge_builder.ir import Shape, TensorType
from ge_builder.ir.sizes import product, same
from ge_builder.ops.families.attention.call import COMPRESSED, Dequantisation, Granularity
from ge_builder.ops.families.attention.rules import Types
from ge_builder.ops.indexing.rule import IndexRule


class _Whole(Exception):
    """An operand's shape does not show where its heads lie."""


def query_axes(layout: str, depth: str) -> str:
    """The axes of a tensor in `layout` that has the query's heads."""
    names = {"B": "b", "N": "(g r)", "S": "s", "T": "s", "D": depth, "H": f"(g r {depth})"}
    return " ".join(names[axis] for axis in layout)


def _cache_axes(layout: str, batch: str, depth: str) -> str:
    names = {"B": batch, "N": "g", "H": f"(g {depth})", "D": "_" if "d" in layout else depth}
    return " ".join(names.get(axis, "_") for axis in layout)


def _channel_axes(shape: Shape, heads: tuple[str, int], depth: tuple[str, int]) -> str:
    """The axes of one number, or of one for each channel. `heads` and `depth` are factors, each with its size."""
    axes, wide = ["1"] * len(shape), [k for k, size in enumerate(shape) if size != 1]
    if not wide:
        return " ".join(axes)
    if len(shape) > 1 and same(shape[-1], depth[1]) and [shape[k] for k in wide[:-1]] in ([heads[1]], []):
        axes[wide[0] if len(wide) > 1 else -2], axes[-1] = f"({heads[0]})", depth[0]
    elif len(wide) == 1 and same(shape[wide[0]], product((heads[1], depth[1]))):
        axes[wide[0]] = f"({heads[0]} {depth[0]})"
    else:
        raise _Whole
    return " ".join(axes)


class _Rule:
    """Collects the axes of the operands, and the factors that they keep whole."""

    def __init__(self, call: Types) -> None:
        self.call, self.whole = call, {"e"}
        batch, _, self.rows, _ = call.sizes
        self.batch = -1 if call.is_packed else batch
        if len(call.keys) > 1:
            self.whole.add("b")
        is_placed = call.band.bounded or call.query_lengths is not None or call.decode_window is not None
        if is_placed or (call.may_decode and call.gives_lse):  # a part of one query would be a decode step
            self.whole.add("s")

    def along(self, factor: str, size: int) -> str:
        """The axis of an operand that follows the batch or the queries; if it is longer, they can't be split."""
        if size == 1 or same(size, self.batch if factor == "b" else self.rows):
            return "_" if self.call.is_packed else factor
        self.whole.add(factor)
        return "_"

    def scores(self, x: TensorType | None) -> str:
        """The axes of a mask or a bias."""
        if x is None:
            return ""
        if x.rank == 2 and self.call.decodes is None:
            self.whole.update("bs")
            return "_ _"
        if x.rank == 2:
            return f"{self.along('b' if self.call.decodes else 's', x.shape[0])} _"
        return f"{self.along('b', x.shape[0])} {'(g r)' * (x.rank == 4)} {self.along('s', x.shape[-2])} _"

    def lengths(self, x: TensorType | None) -> str:
        return "" if x is None or not x.rank else self.along("b", x.shape[0])

    def factors(self, how: Dequantisation[TensorType], x: TensorType, depth: tuple[str, int]) -> str:
        """The axes of a scale or an offset of a quantised cache."""
        shape, kind = x.shape if how.row is None else x.shape[1:], how.granularity
        if kind is Granularity.CHANNEL:
            axes = _channel_axes(shape, ("g", self.call.kv_heads), depth)
        elif kind is Granularity.TOKEN:
            axes = f"{'1' * (len(shape) == 3)} {self.along('b', shape[-2])} _"
        elif kind is Granularity.TOKEN_AND_HEAD:
            axes = f"{self.along('b', shape[0])} g _"
        else:
            axes = {Granularity.HEAD: "g", Granularity.SLOT: "_ _", Granularity.SLOT_AND_HEAD: "_ g _"}[kind]
        return axes if how.row is None else f"_ {axes}"

    def inputs(self) -> dict[str, str]:
        call = self.call
        batch = "b" if call.block_table is None and len(call.keys) == 1 else "_"
        depths = [(name, call.cache_sizes(x[0]).depth) for name, x in (("d", call.keys), ("e", call.values))]
        found = {
            "query": query_axes(call.layout, "d"),
            "key": _cache_axes(call.cache_layout(call.keys[0]), batch, "d"),
            "value": _cache_axes(call.cache_layout(call.values[0]), batch, "e"),
            "query_rope": query_axes(call.layout, "p"),
            "key_shared_prefix": _cache_axes(call.layout, "_", "d"),
            "value_shared_prefix": _cache_axes(call.layout, "_", "e"),
            "real_shift" if call.trains else "pse_shift": self.scores(call.pse_shift),
            "sink" if call.trains else "learnable_sink": "(g r)",
        }
        if call.key_rope is not None:
            found["key_rope"] = _cache_axes(call.cache_layout(call.key_rope), batch, "p")
        if call.full_mask is not None:
            found["atten_mask"] = self.scores(call.full_mask)
        if call.block_table is not None:
            found["block_table"] = f"{self.along('b', call.block_table.shape[0])} _"
        for name, x in (
            (call.query_lengths_name, call.read_query_lengths),
            (call.kv_lengths_name, call.kv_lengths),
            ("prefix", call.always_visible),
        ):
            if x is not None:
                found[name] = self.lengths(x)
        for name, x in (("quant_scale2", call.quant_scale), ("quant_offset2", call.quant_offset)):
            if x is not None:
                found[name] = _channel_axes(x.shape, ("g r", call.heads), depths[1])
        for how, depth in zip(call.dequantisations, depths, strict=False):
            for name, x in (("scale", how.scale), ("offset", how.offset)):
                if x is not None:
                    found[f"{how.prefix}_{name}"] = self.factors(how, x, depth)
        return found


def attention_rule(call: Types, outputs: Mapping[str, str], states: Mapping[str, str]) -> IndexRule | None:
    """The rule of a call. `outputs` has the axes of the results other than `attention_out`."""
    may_be_full = call.decodes is None and call.full_mask is None and call.mask is not None
    if call.kv_heads < 1 or (may_be_full and call.mask is not None and call.mask.shape[-2:] != COMPRESSED):
        return None
    rule = _Rule(call)
    try:
        inputs = rule.inputs()
    except _Whole:
        return None
    is_linear = not (outputs or call.dequantisations) and call.quant_scale is None
    return IndexRule(
        inputs,
        {"attention_out": query_axes(call.output_layout, "e"), **outputs},
        {"g": call.kv_heads, "r": call.heads // call.kv_heads},
        whole=" ".join(sorted(rule.whole)),
        linear=["value value_shared_prefix"] * is_linear,
        states=states,
    )
