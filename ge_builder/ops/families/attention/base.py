"""The hooks that the attention operators share. Each operator only says how its call fills in `AttentionArgs`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ge_builder.error import DTypeError, OperatorError, UnsupportedError
from ge_builder.ir import Array, DataType, Shape, TensorType, Value
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.families.attention import kernel, limits, lowering, rules
from ge_builder.ops.families.attention.call import (
    NO_KEY_LSE,
    UNLIMITED,
    AttentionArgs,
    Dequantisation,
    Granularity,
    shape_in,
)
from ge_builder.ops.families.attention.decomposition import SpeltOut, spell_out
from ge_builder.ops.families.attention.indexing import attention_rule, query_axes
from ge_builder.ops.families.attention.work import attention_work, cache_use
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.work import CacheUse, Load, Work
from ge_builder.ops.inference.attrs import refusal_of
from ge_builder.ops.inference.rules import require_float
from ge_builder.ops.lowering.emitter import Emitter, Operand

if TYPE_CHECKING:
    from ge_builder.ops.compute.expansion import Expansion

_QUANTISED_QUERIES = d.FLOAT8S | {d.INT8}


class Attention(Op):
    """An operator that computes softmax(query @ key.T) @ value."""

    def by_name(self, operands: Sequence[Any]) -> dict[str, Any]:
        return {port.name: x for port, x in zip(self.proto.inputs, operands, strict=True)}

    def args(self, operands: Sequence[Any]) -> AttentionArgs[Any]:
        raise NotImplementedError

    def checked_shape(self, call: rules.Types) -> Shape:
        """Check the call, and return the shape of its output."""
        sizes = rules.check_heads("query", call.query, call.layout, "num_heads", call.heads)
        if not refusal_of(self):  # a refused input may change what the others must be
            rules.check(call)
        if call.values and call.values[0].rank == len(call.cache_layout(call.values[0])):
            sizes = sizes._replace(depth=call.cache_sizes(call.values[0]).depth)
        return shape_in(call.output_layout, sizes._replace(heads=call.heads))

    def limits(self, *operands: Any) -> Iterable[str]:
        return () if refusal_of(self) else limits.board_limits(self.args(operands))

    def guesses(self, *operands: Any) -> Iterable[str]:
        return () if refusal_of(self) else limits.open_points(self.args(operands))

    def work(self, load: Load, *operands: Any) -> Work:
        return attention_work(self.args(operands), load)

    def cache_use(self, *operands: Any) -> CacheUse | None:
        return cache_use(self.args(operands))

    def spelt_out(self, parts: Expansion, operands: Sequence[Any]) -> SpeltOut | None:
        types = [None if value is None else value.type for value in self.node.inputs]
        if refusal_of(self) or not all(x is None or (x.ranked and x.typed) for x in types):
            return None
        return spell_out(parts, self.args(self.operands(types)), self.args(operands))


def check_band(before: tuple[str, int], after: tuple[str, int]) -> None:
    """Check the two attributes that bound the band, each given with its name."""
    if before[1] + after[1] < 0:
        raise OperatorError(
            f"{before[0]}={before[1]} and {after[0]}={after[1]} leave no key visible; their sum must not be negative"
        )


class InferenceAttention(Attention):
    """PromptFlashAttention, IncreFlashAttention and FusedInferAttentionScore, which has the inputs of both."""

    moves = ("key", "value", "key_rope", "atten_mask", "pse_shift")
    int8_scales: ClassVar[Sequence[str]] = ("dequant_scale1", "quant_scale1", "dequant_scale2")
    query_lengths_port, kv_lengths_port = "actual_seq_lengths", "actual_seq_lengths_kv"
    may_decode = has_unused_outputs = True

    # For the operators that lack these attributes.
    sparse_mode = block_size = antiquant_mode = key_antiquant_mode = value_antiquant_mode = 0
    pre_tokens = next_tokens = UNLIMITED
    softmax_lse_flag = False

    def _dequantisations(self, given: dict[str, Any]) -> list[Dequantisation[Any]]:
        found: list[tuple[str, int | None]] = [("key_antiquant", None), ("value_antiquant", None)]
        if given.get("key_antiquant_scale") is None:
            if given.get("antiquant_scale") is None:
                return []
            found = [("antiquant", 0), ("antiquant", 1)]
        kinds = [getattr(self, f"{prefix}_mode") for prefix, _ in found]
        if max(kinds) >= len(Granularity):  # `infer` refuses it
            return []
        return [
            Dequantisation(prefix, given[f"{prefix}_scale"], given[f"{prefix}_offset"], Granularity(kind), row)
            for (prefix, row), kind in zip(found, kinds, strict=True)
        ]

    def args(self, operands: Sequence[Any]) -> AttentionArgs[Any]:
        given = self.by_name(operands)
        keys, values = (x if isinstance(x, tuple | list) else (x,) for x in (given["key"], given["value"]))
        layouts = self.input_layout.split("_")
        return AttentionArgs(
            query=given["query"],
            keys=keys,
            values=values,
            heads=self.num_heads,
            kv_heads=self.num_key_value_heads or self.num_heads,
            scale=self.scale if "scale" in self.proto.attr else self.scale_value,
            layout=layouts[0],
            output_layout=layouts[-1],
            sparse_mode=self.sparse_mode,
            pre_tokens=self.pre_tokens,
            next_tokens=self.next_tokens,
            inner_precise=self.inner_precise,
            query_lengths_name=self.query_lengths_port,
            kv_lengths_name=self.kv_lengths_port,
            block_size=self.block_size,
            gives_lse=self.softmax_lse_flag,
            may_decode=self.may_decode,
            pse_shift=given["pse_shift"],
            mask=given["atten_mask"],
            query_lengths=given.get(self.query_lengths_port),
            kv_lengths=given[self.kv_lengths_port],
            query_padding=given.get("query_padding_size"),
            kv_padding=given.get("kv_padding_size"),
            block_table=given.get("block_table"),
            query_rope=given.get("query_rope"),
            key_rope=given.get("key_rope"),
            key_prefix=given.get("key_shared_prefix"),
            value_prefix=given.get("value_shared_prefix"),
            prefix_length=given.get("actual_shared_prefix_len"),
            sink=given.get("learnable_sink"),
            quant_scale=given["quant_scale2"],
            quant_offset=given["quant_offset2"],
            dequantisations=self._dequantisations(given),
        )

    def check_attrs(self) -> None:
        heads, kv_heads = self.num_heads, self.num_key_value_heads
        if heads <= 0:
            raise OperatorError(f"num_heads={heads} must be above 0")
        if kv_heads < 0 or heads % (kv_heads or heads):
            raise OperatorError(f"num_key_value_heads={kv_heads} must divide num_heads={heads}, or be 0 for as many")
        check_band(("pre_tokens", self.pre_tokens), ("next_tokens", self.next_tokens))

    def result_dtypes(self, *operands: Any) -> Sequence[DataType]:
        given = self.by_name(operands)
        dtype = given["query"].dtype
        if dtype in _QUANTISED_QUERIES:
            dtype = d.FLOAT16 if given.get("query_rope") is None else given["query_rope"].dtype
        return [dtype if given["quant_scale2"] is None else d.INT8, d.FLOAT][: len(self.proto.outputs)]

    def _check_scales(self, given: dict[str, Any]) -> None:
        query, scales = given["query"], [name for name in self.int8_scales if given[name] is not None]
        if query.dtype not in _QUANTISED_QUERIES:
            require_float("query", query)
            if scales:
                raise DTypeError(f"{scales[0]} is only for an int8 query, not for query {query}")
        elif len(scales) < len(self.int8_scales) and given.get("dequant_scale_query") is None:
            raise DTypeError(f"query {query} needs all of {', '.join(self.int8_scales)}")
        for prefix in ("antiquant", "key_antiquant", "value_antiquant"):
            if given.get(f"{prefix}_offset") is not None and given[f"{prefix}_scale"] is None:
                raise OperatorError(f"{prefix}_offset needs {prefix}_scale")

    def infer(self, *operands: Any) -> list[TensorType]:
        self._check_scales(self.by_name(operands))
        if max(self.key_antiquant_mode, self.value_antiquant_mode) >= len(Granularity):
            raise UnsupportedError("the antiquant mode 6 can't run on the CPU: it is for float4, which an A2 lacks")
        call = self.args(operands)
        shape = self.checked_shape(call)
        lse = shape_in("TND" if call.is_packed else "BNSD", call.sizes._replace(heads=call.heads, depth=1))
        return list(map(TensorType, self.result_dtypes(*operands), (shape, lse if call.gives_lse else (0,))))

    def index_rule(self, *operands: Any) -> IndexRule | None:
        call = self.args(operands)
        lse = {"softmax_lse": query_axes("TND" if call.is_packed else "BNSD", "1")} if call.gives_lse else {}
        return attention_rule(call, lse, {"num_heads": "(g r)", "num_key_value_heads": "g"})

    def decompose(self, parts: Expansion, *operands: Any) -> list[Value] | None:
        if self.softmax_lse_flag or (found := self.spelt_out(parts, operands)) is None:
            return None
        return [found.out] if len(self.proto.outputs) == 1 else [found.out, parts.const(np.zeros(0, np.float32))]

    def kernel(self, *operands: Any) -> list[Array]:
        call = self.args(operands)
        out, peak, total = kernel.attend(call, self.results[0].shape)
        if not call.gives_lse:
            return [out, np.zeros(0)][: len(self.results)]
        lse = np.where(total == 0, NO_KEY_LSE[bool(call.decodes)], peak + np.log(total))
        return [out, lse[0].swapaxes(0, 1) if call.is_packed else lse]

    def lower(self, onnx: Emitter, *operands: Any) -> Sequence[Operand]:
        return lowering.lower(onnx, self.args(operands))[: len(self.results)]
