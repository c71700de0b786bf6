"""Feed-forward networks in one operator."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ge_builder.error import OperatorError, ShapeError, UnsupportedError
from ge_builder.ir import Array, Attr, DataType, Proto, TensorType, Value, sizes
from ge_builder.ir.dtypes import INTEGRAL
from ge_builder.ops import declare as d
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.declare import DynamicInput, Input, OptionalInput, Output
from ge_builder.ops.families.moe.groups import FAST_GELU, GELU_TANH, RELU, SILU, GroupedFormula, member
from ge_builder.ops.families.moe.product import Factors, expert_product, require_factor_shape
from ge_builder.ops.families.quant.arithmetic import INT4, Tensor, given, require_factor
from ge_builder.ops.families.quant.checks import group_ends, matrix_shape, output_dtype, require_inner, rows_past
from ge_builder.ops.families.quant.dynamic import lower_quantised_rows, quantised_rows
from ge_builder.ops.families.quant.limits import LONGEST_AXIS, above, odd_int4, quantised_output, unlisted_dtypes
from ge_builder.ops.indexing.rule import IndexRule
from ge_builder.ops.indexing.work import Load, Work, busy_share, expert_products
from ge_builder.ops.inference.rules import differ, require_rank, require_shape
from ge_builder.ops.lowering.emitter import Emitter, Operand

_PLAIN = {"relu": RELU, "gelu": GELU_TANH, "fastgelu": FAST_GELU, "silu": SILU}
_GATED = {"reglu": RELU, "geglu": GELU_TANH, "swiglu": SILU}
_OPERATORS = {RELU: "Relu", GELU_TANH: "Gelu", FAST_GELU: "FastGelu", SILU: "Swish"}
_FORMS = (
    # x, weight, bias, deq_scale, antiquant_scale, y
    "float16 float16 -|float16 - - float16",
    "bfloat16 bfloat16 -|float32 - - bfloat16",
    "int8 int8 -|int32 uint64|int64|float32 - float16",
    "int8 int8 -|int32 bfloat16 - bfloat16",
    "float16 int8|int4 -|float16 - float16 float16",
    "bfloat16 int8|int4 -|float32 - bfloat16 bfloat16",
)
_OPERANDS, _BIASES = {d.FLOAT16, d.INT8}, {d.FLOAT16, d.INT32}


class FFN(GroupedFormula):
    """y = activation(x @ weight1 + bias1) @ weight2 + bias2, for one network or for each expert's rows.

    `activation` is "relu", "gelu" (the tanh form), "fastgelu" or "silu"; "reglu", "geglu" and "swiglu" multiply the
    first half of the hidden units by the activated second half. With weights [experts, k, n], `expert_tokens` holds the
    experts' numbers of rows, or their cumulative ends with `tokens_index_flag`, and each factor has a row per expert.

    With an int8 x, each sum is multiplied by its `deq_scale`, and the hidden units become round(h * scale + offset);
    y is bfloat16 if `output_dtype` is 1, and else float16. With an `antiquant_scale`, a weight stands for (weight +
    antiquant_offset) * antiquant_scale. `inner_precise` only trades a board's precision for speed.
    """

    proto = Proto(
        [
            Input("x", _OPERANDS),
            Input("weight1", _OPERANDS),
            Input("weight2", _OPERANDS),
            OptionalInput("expert_tokens", {d.INT64}),
            OptionalInput("bias1", _BIASES),
            OptionalInput("bias2", _BIASES),
            OptionalInput("scale", {d.FLOAT}),
            OptionalInput("offset", {d.FLOAT}),
            OptionalInput("deq_scale1", {d.UINT64}),
            OptionalInput("deq_scale2", {d.UINT64}),
            OptionalInput("antiquant_scale1", {d.FLOAT16}),
            OptionalInput("antiquant_scale2", {d.FLOAT16}),
            OptionalInput("antiquant_offset1", {d.FLOAT16}),
            OptionalInput("antiquant_offset2", {d.FLOAT16}),
        ],
        [Output("y", {d.FLOAT16})],
        [
            Attr("activation", d.String),
            Attr("inner_precise", d.Int, 0),
            Attr("output_dtype", d.Int, -1),
            Attr("tokens_index_flag", d.Bool, False),
        ],
    )
    also_on_boards = d.dtypes("BF16 INT4 INT64 FLOAT")
    choices = {"activation": (*_PLAIN, *_GATED), "inner_precise": (0, 1), "output_dtype": (-1, 0, 1)}
    moves = ("x", "weight1", "weight2")
    notes = (
        "An A2 takes at most 256 experts, and a gated activation only in float16, `inner_precise` 1 and no experts.",
    )

    def _named(self, operands: Sequence[Any]) -> dict[str, Any]:
        return {port.name: given(x) for port, x in zip(self.proto.inputs, operands, strict=True)}

    def _factors(self, named: Mapping[str, Any], layer: int) -> Factors:
        bias, scale, *antiquant = (f"{name}{layer}" for name in ("bias", "deq_scale", *Factors._fields[3:]))
        return Factors(named[bias], named[scale], None, *(named[name] for name in antiquant))

    def result_dtypes(self, x: TensorType, *others: Any) -> Sequence[DataType]:
        return [x.dtype if x.dtype not in INTEGRAL else d.BF16 if self.output_dtype == 1 else d.FLOAT16]

    def limits(self, x: TensorType, *others: Any) -> Iterator[str]:
        named, (y,) = self._named((x, *others)), self.result_dtypes(x)
        for layer in (1, 2):
            ports = [f"{name}{layer}" for name in ("weight", "bias", "deq_scale", "antiquant_scale")]
            yield from unlisted_dtypes(_FORMS, x=x, **{port: named[port] for port in ports}, y=y)
            yield from above(f"the inner axis of weight{layer}", named[ports[0]].shape[-2], LONGEST_AXIS)
            yield from odd_int4(ports[0], named[ports[0]])
        weight, tokens = named["weight2"], named["expert_tokens"]
        yield from above("the number of experts", 0 if tokens is None else tokens.size, 256)
        if differ(x.shape[-1], weight.shape[-1]):
            yield f"weight2 {weight} must give rows as wide as those of x {x}"
        if self.activation in _GATED and (
            tokens is not None or weight.dtype is not d.FLOAT16 or not self.inner_precise
        ):
            yield f'"{self.activation}" needs float16, inner_precise=1 and no experts'
        if self.inner_precise and weight.dtype is d.BF16:
            yield "bfloat16 needs inner_precise=0"

    def infer(self, x: TensorType, *others: Any) -> TensorType:
        named = self._named((x, *others))
        first, second, tokens = others[0], others[1], named["expert_tokens"]
        require_factor("x", x)
        inner, experts = matrix_shape("x", x, False)[-1], () if tokens is None else (tokens.size,)
        for layer, weight in enumerate((first, second), 1):
            require_factor(f"weight{layer}", weight)
            require_shape(f"weight{layer}", weight, (*experts, -1, -1), "a matrix, or one per entry of expert_tokens")
            self._check_factors(layer, weight, self._factors(named, layer), x.dtype in INTEGRAL)
        require_inner(f"x {x}", f"weight1 {first}", inner, first.shape[-2])
        hidden = second.shape[-2]
        if differ(first.shape[-1], sizes.times(hidden, 2) if self.activation in _GATED else hidden):
            each = "two columns" if self.activation in _GATED else "a column"
            raise ShapeError(f"weight1 {first} must have {each} for each row of weight2 {second}")
        if (named["scale"] is not None) != (x.dtype in INTEGRAL) or (named["offset"] and not named["scale"]):
            raise OperatorError("an int8 x, scale and any offset go together; give all or none")
        for name in ("scale", "offset"):
            if (factor := named[name]) is not None and factor.size != 1:
                shape = experts if experts and factor.rank == 1 else (*experts, hidden)
                require_shape(name, factor, shape, "one number, or one for each hidden unit, for each expert")
        if tokens is not None:
            rows = sizes.product(x.shape[:-1])
            group_ends("expert_tokens", tokens, rows, counts=not self.tokens_index_flag, cover=True)
        return TensorType(self.result_dtypes(x)[0], (*x.shape[:-1], second.shape[-1]))

    def _check_factors(self, layer: int, weight: TensorType, factors: Factors, is_quantised: bool) -> None:
        if (factors.scale is not None) != is_quantised:
            raise OperatorError(f"an int8 x and deq_scale{layer} go together; give both or neither")
        if (
            factors.antiquant_scale is None
            and not is_quantised
            and (weight.dtype in INTEGRAL or factors.antiquant_offset)
        ):
            raise OperatorError(f"a quantised weight{layer} needs antiquant_scale{layer}")
        for name, factor in zip(("bias", "deq_scale", "", *Factors._fields[3:]), factors, strict=True):
            if factor is not None:
                require_rank(f"{name}{layer}", factor, *range(weight.rank - 1, weight.rank + ("anti" in name)))
                require_factor_shape(f"{name}{layer}", factor, weight.shape[:-2], *weight.shape[-2:])

    def work(self, load: Load, x: TensorType, first: TensorType, second: TensorType, *_: object) -> Work:
        most, experts = sizes.product(x.shape[:-1]), sizes.product(first.shape[:-2])
        rows, per_row = load.rows(most, experts), (first.size + second.size) // max(experts, 1)
        return expert_products(x, most, rows, per_row, busy_share(rows, experts), "x y", "weight1 weight2")

    def index_rule(self, x: TensorType, *others: Any) -> IndexRule | None:
        named = self._named((x, *others))
        if any(a is not b for a, b in zip(named.values(), (x, *others), strict=True)):
            return None
        experts, hidden = "e " * (named["expert_tokens"] is not None), "(2 f)" if self.activation in _GATED else "f"
        inputs = {"x": "... k", "weight1": f"{experts}k {hidden}", "weight2": f"{experts}f n"}
        whole = "..." if experts else ""
        for name, factor in list(named.items())[4:]:
            if factor is not None and factor.size != 1 and factor.rank > bool(experts):
                has_blocks = factor.rank > 1 + bool(experts)
                inputs[name] = experts + "_ " * has_blocks + {"1": hidden, "2": "n"}.get(name[-1], "f")
                whole += " f" * (has_blocks and name.endswith("2"))
        return IndexRule(inputs, {"y": "... n"}, whole=whole, reduced={"f": "sum"}, added=["bias2"])

    def decompose(self, parts: Expansion, x: Value, first: Value, second: Value, *others: Any) -> Value | None:
        tokens, bias1, bias2, *factors = others
        if tokens is not None or any(factors) or any(bias and not bias.type.size for bias in (bias1, bias2)):
            return None
        hidden = parts.call("BatchMatMulV2", x, first, bias1)
        if self.activation in _GATED:
            value, gate = parts.call("Split", -1, hidden, num_split=2)
            hidden = parts.call("Mul", value, parts.call(_OPERATORS[_GATED[self.activation]], gate))
        else:
            hidden = parts.call(_OPERATORS[_PLAIN[self.activation]], hidden)
        y: Value = parts.call("BatchMatMulV2", hidden, second, bias2)
        return y

    def compute(self, on: Any, x: Tensor, *others: Tensor) -> Tensor:
        named = self._named((x, *others))
        if (tokens := named.pop("expert_tokens")) is None:
            return self._network(on, x, named)
        rows = on.rows(x)
        ends = on.ends(tokens, self.countable(tokens.shape[0]), not self.tokens_index_flag)
        results = []
        for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            own = {
                name: t if t is None or name == "x" or tuple(t.shape) == (1,) else on.item(t, expert)
                for name, t in named.items()
            }
            results.append(self._network(on, on.part(rows, start, end), own))
        return on.like_rows(on.joined(results), x)

    def _network(self, on: Any, x: Tensor, named: Mapping[str, Any]) -> Tensor:
        hidden = expert_product(on, x, named["weight1"], self._factors(named, 1))
        if self.activation in _GATED:
            value, gate = on.halves(hidden)
            hidden = value * on.activated(gate, _GATED[self.activation])
        else:
            hidden = on.activated(hidden, _PLAIN[self.activation])
        if named["scale"] is not None:
            hidden = hidden * on.real(named["scale"])
            hidden = on.quantised(hidden if named["offset"] is None else hidden + on.real(named["offset"]), d.INT8)
        return expert_product(on, on.ranked(hidden, x), named["weight2"], self._factors(named, 2))


_FACTORS = d.FLOAT8S | {d.INT8}


class GroupedMatmulSwigluQuantV2(GroupedFormula):
    """y, y_scale = DynamicQuant(SwiGlu((x @ weight[e]) * weight_scale[e] * x_scale)), for the rows of each expert e.

    `group_list` holds the experts' cumulative row ends, or their numbers of rows if `group_list_type` is 1. A list
    holds one tensor for all experts, or one for each. With `dequant_mode` 1 the scales have a row for each block of the
    inner axis. `weight_assist_matrix` is the bias of GroupedMatmul's int8 × int4 form, and `smooth_scale` smooths each
    expert's rows before they are quantised. `quant_dtype` is a DataType, with 0 for int8.
    """

    proto = Proto(
        [
            Input("x", _FACTORS),
            Input("x_scale", d.dtypes("FLOAT FLOAT8_E8M0")),
            Input("group_list", {d.INT64}),
            DynamicInput("weight", _FACTORS),
            DynamicInput("weight_scale", d.FLOATS | d.dtypes("FLOAT8_E8M0")),
            DynamicInput("weight_assist_matrix", {d.FLOAT}),
            OptionalInput("bias", {d.FLOAT}),
            OptionalInput("smooth_scale", {d.FLOAT}),
        ],
        [Output("y", _FACTORS), Output("y_scale", d.dtypes("FLOAT FLOAT8_E8M0"))],
        [
            Attr("dequant_mode", d.Int, 0),
            Attr("dequant_dtype", d.Int, 0),
            Attr("quant_mode", d.Int, 0),
            Attr("quant_dtype", d.Int, 0),
            Attr("transpose_weight", d.Bool, False),
            Attr("group_list_type", d.Int, 0),
            Attr("tuning_config", d.ListInt, [0]),
        ],
    )
    choices = {"group_list_type": (0, 1), "dequant_mode": (0, 1, 2)}
    moves = ("x", "weight")
    also_on_boards = frozenset({INT4, d.UINT64})
    refuses = {
        "bias": "it is reserved, and no board takes it",
        "quant_mode": "only the quantisation of each token is documented",
        "dequant_dtype": "only float32 is documented",
    }

    def check_attrs(self) -> None:
        output_dtype("quant_dtype", self.quant_dtype or d.INT8, _FACTORS | d.FLOAT4S)

    def result_dtypes(self, *operands: Any) -> Sequence[DataType]:
        return DataType(self.quant_dtype or d.INT8), d.FLOAT

    def limits(self, x: TensorType, *others: Any) -> Iterator[str]:
        yield from quantised_output(self, self.result_dtypes()[0], x)
        yield from above("the inner axis", x.shape[-1], LONGEST_AXIS)
        if x.dtype not in INTEGRAL or (self.dequant_mode and others[2][0].dtype is not INT4):
            yield "an A2 takes only integers, and scales for blocks only with an int4 weight"

    def unspecified(self, x: TensorType, _: TensorType, group_list: TensorType, *others: Any) -> Mapping[int, str]:
        return dict.fromkeys((0, 1), rows_past("group_list", group_list, x.shape[0], counts=self.group_list_type == 1))

    def infer(self, x: TensorType, x_scale: TensorType, group_list: TensorType, *others: Any) -> list[TensorType]:
        weights, scales, assists, _, smooth = others
        require_factor("x", x)
        require_rank("x", x, 2)
        group_ends("group_list", group_list, x.shape[0], counts=self.group_list_type == 1)
        if not weights or len(scales) != len(weights) or not group_list.size:
            raise OperatorError("weight and weight_scale must hold equally many tensors, and for one expert at least")
        experts = group_list.shape if weights[0].rank != 2 and len(weights) == 1 else ()
        if not experts and differ(len(weights), group_list.size):
            raise ShapeError(f"group_list has {group_list.size} groups, but weight has {len(weights)} matrices")
        k, n = matrix_shape("weight", weights[0], self.transpose_weight)[-2:]
        require_inner(f"x {x}", f"weight {weights[0]}", x.shape[1], k)
        if n > 0 and n % 2:
            raise ShapeError(f"weight {weights[0]} must give an even number of columns: a gate and a value each")
        for weight in weights:
            require_factor("weight", weight)
            require_shape("weight", weight, (*experts, *weights[0].shape[-2:]), "a matrix for each group")
        y = TensorType(self.result_dtypes()[0], (x.shape[0], sizes.quotient(n, 2)))
        if self.dequant_mode == 2:
            raise UnsupportedError("dequant_mode=2 is for the MX formats, which the CPU does not compute")
        require_shape("x_scale", x_scale, x.shape[:1], "a number for each row of x")
        for scale in scales:
            require_rank("weight_scale", scale, len(experts) + 1 + self.dequant_mode)
            require_factor_shape("weight_scale", scale, experts, k, n)
        for assist in filter(given, assists):
            if (x.dtype, weights[0].dtype) != (d.INT8, INT4) or len(assists) != len(weights):
                raise OperatorError("weight_assist_matrix goes with an int8 x, and has a tensor for each int4 weight")
            require_shape("weight_assist_matrix", assist, (*experts, n), "a number for each column of each group")
        if smooth is not None:
            require_shape("smooth_scale", smooth, (group_list.size, y.shape[1])[: max(smooth.rank, 1)], "per group")
        return [y, TensorType(d.FLOAT, x.shape[:1])]

    def decompose(self, parts: Expansion, x: Value, x_scale: Value, group_list: Value, *others: Any) -> Any:
        weights, scales, assists, _, smooth = others
        if smooth is not None:
            return None
        attrs = {name: getattr(self, name) for name in ("transpose_weight", "group_list_type")}
        operands: list[Any] = [[x], weights, assists, scales, [], [], [], group_list, x_scale]
        (product,) = parts.call("GroupedMatmul", *operands, y_num=1, split_item=3, group_type=0, dtype=3, **attrs)
        return parts.call("DynamicQuant", parts.call("SwiGlu", product), dst_type=int(self.result_dtypes()[0]))

    def kernel(self, *operands: Any) -> tuple[Array, Array]:
        return quantised_rows(super().kernel(*operands), self.results[0].dtype)

    def lower(self, onnx: Emitter, *operands: Any) -> list[Operand]:
        return lower_quantised_rows(onnx, super().lower(onnx, *operands), self.results[0].dtype)

    def compute(self, on: Any, x: Tensor, x_scale: Tensor, group_list: Tensor, *others: Any) -> Tensor:
        """The activations, before they are quantised."""
        lists = [[tensor for tensor in listed if given(tensor) is not None] for listed in others[:3]]
        stacked, smooth, results = len(lists[0][0].shape) == 3, others[-1], []
        ends = on.ends(group_list, self.countable(group_list.shape[0]), self.group_list_type == 1)
        for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            weight, scale, assist = (member(on, listed, expert, stacked) for listed in lists)
            weight = on.transposed(weight, self.transpose_weight)
            product = expert_product(on, on.part(x, start, end), weight, Factors(assist, scale))
            gate, value = on.halves(product * on.column(on.real(on.part(x_scale, start, end))))
            t = on.activated(gate, SILU) * value
            results.append(t if smooth is None else t * on.real(on.item(smooth, expert)))
        return on.joined(results, on.size(x, 0))
