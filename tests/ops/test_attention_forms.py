"""The forms that only FusedInferAttentionScore has, and the operator for training."""

import numpy as np
import pytest

from ge_builder.error import ShapeError, UnsupportedError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.ops.compute.expansion import Expansion
from ge_builder.ops.indexing.factors import Role, factoring
from ge_builder.ops.registry import op_for, prototype
from tests.ops.attention_oracle import CAUSAL, attention, from_bnsd, one_sequence, packed, to_bnsd, unpaged
from tests.ops.test_attention import COMPRESSED, F32, FIAS, GROUPED, KV, PFA, Q1, TABLE, Q, int8, ints, mask
from tests.support.graphs import compute
from tests.support.index_rules import check_decomposition
from tests.support.operators import FLOATS, case, random, rows


def causal(i, j, d):
    return j <= i + d


def named(op, given, oracle, **attrs):
    """A row whose inputs are given by name. The oracle gets them by name, and a list of one tensor as that tensor."""
    ports = [port.name for port in prototype(op.__name__).inputs]
    given = given | {name: [given[name]] for name in ("key", "value") if op is FIAS}

    def by_name(*arrays):
        found = {name: x[0] if isinstance(x, list) else x for name, x in zip(ports, arrays, strict=True)}
        return oracle(*(found[name] for name in given))

    return case(op, list(map(given.get, ports)), by_name, **{"over": F32} | attrs)


def fused(oracle, attrs=None, query=Q, key=KV, value=None, **given):
    attrs = GROUPED | {"output": "attention_out"} | (attrs or {})
    return named(FIAS, {"query": query, "key": key, "value": value or key} | given, oracle, **attrs)


def joined(*parts):
    return np.concatenate(parts, -1)


ENDS = {"actual_seq_lengths": ints(3, 7), "actual_seq_lengths_kv": ints(5, 9)}
TND = {"input_layout": "TND", "sparse_mode": 3, "scale": 0.25}
WITH_LSE = {"softmax_lse_flag": True, "output": None}


def latent(layout, cache):
    """DeepSeek's decoding, with two queries to a sequence: one key head, whose rotary part has a cache of its own."""
    first, last = layout.split("_")[0], layout.split("_")[-1]

    def plain(x):
        return x.transpose(0, 1, 3, 2, 4).reshape(5, 1, 4, -1) if x.ndim == 5 else x

    def oracle(q, k, v, q_rope, k_rope, *_):
        q, q_rope = (to_bnsd(x.reshape(2, 2, 4, -1), "BSND", 4) for x in (q, q_rope))
        k, v, k_rope = (unpaged(plain(x), TABLE, [10, 3], 1) for x in (k, v, k_rope))
        out = attention(joined(q, q_rope), list(map(joined, k, k_rope)), v, sees=causal, scale=0.25)[0]
        if last in ("NBSD", "NTD"):
            return out.swapaxes(0, 1).reshape((4, 2, 2, 8) if last == "NBSD" else (4, 4, 8))
        return from_bnsd(out, "BSND").reshape(query(8))

    def query(depth):
        return {"BSH": (2, 2, 4 * depth), "BSND": (2, 2, 4, depth), "TND": (4, 4, depth)}[first]

    attrs = TND | {"input_layout": layout, "num_key_value_heads": 1, "block_size": 4}
    given = {"query_rope": query(4), "key_rope": cache(4), "atten_mask": COMPRESSED, "block_table": TABLE}
    given |= {"actual_seq_lengths_kv": ints(10, 3), "actual_seq_lengths": ints(2, 4) if first == "TND" else None}
    return fused(oracle, attrs, query(8), cache(8), **given)


test_deepseek = rows(
    fused(lambda q, k, v: attention(q, k, v)[0], {"over": FLOATS}, value=(2, 2, 7, 4)),
    fused(lambda q, k, v: attention(q, k, v)[0], query=Q1, value=(2, 2, 7, 4)),
    named(
        PFA,
        {"query": (2, 5, 24), "key": (2, 5, 12), "value": (2, 5, 8), "atten_mask": COMPRESSED},
        lambda q, k, v, _: from_bnsd(
            attention(*map(to_bnsd, (q, k, v), ["BSH"] * 3, (4, 2, 2)), sees=causal)[0], "BSH"
        ),
        **GROUPED | {"input_layout": "BSH", "sparse_mode": 3},
    ),
    fused(
        lambda q, k, v, _, *ends: packed(q, k, v, *ends, sees=causal, scale=0.25),
        TND | WITH_LSE,
        *((7, 4, 12), (9, 2, 12), (9, 2, 8)),
        **{"atten_mask": COMPRESSED} | ENDS,
    ),
    fused(
        lambda q, k, v, q_rope, k_rope, *ends: packed(
            *(x.swapaxes(0, 1) for x in (joined(q, q_rope), joined(k, k_rope), v)), *ends
        ),
        {"input_layout": "NTD_TND"} | WITH_LSE,
        *((4, 7, 8), (2, 9, 8)),
        **{"query_rope": (4, 7, 4), "key_rope": (2, 9, 4)} | ENDS,
    ),
    *(latent(layout, lambda depth: (5, 4, depth)) for layout in ("BSH", "BSH_NBSD", "BSND_NBSD", "TND_NTD")),
    latent("TND", lambda depth: (5, 1, 4, depth)),
    latent("BSND", lambda depth: (5, 1, depth // 2, 4, 2)),
    fused(
        lambda q, k, v, q_rope, k_rope, _: attention(joined(q, q_rope), joined(k, k_rope)[:, :, 4:], v[:, :, 4:])[0],
        {"sparse_mode": 4, "pre_tokens": 2, "next_tokens": 0},
        Q1,
        query_rope=(2, 4, 1, 4),
        key_rope=(2, 2, 7, 4),
        atten_mask=COMPRESSED,
    ),
)


def with_sink(q, k, v, sink):
    """The sink is a key of zeros with a bias, and a value of zeros."""
    k, v = (np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)]) for x in (k, v))
    return attention(q, k, v, joined(np.zeros((1, 4, 5, 7)), np.broadcast_to(sink[:, None, None], (1, 4, 5, 1))))


def with_prefix(q, k, v, k_prefix, v_prefix, length, hidden):
    k, v = (np.concatenate([a[[0, 0], :, : length[0]], b], 2) for a, b in ((k_prefix, k), (v_prefix, v)))
    return attention(q, k, v, mask=hidden[None, None])[0]


def padded(q, k, v, hidden, *_):
    """Batch 0 has rows 2 and 3 and keys 2 to 4; batch 1 has rows 0 to 3 and keys 0 to 4."""
    out = np.zeros(q.shape)
    for b, (top, left) in enumerate([(2, 2), (0, 0)]):
        keys = (x[b, :, left:5] for x in (k, v))
        out[b, :, top:4] = one_sequence(q[b, :, top:4], *keys, hidden=hidden[top:4, left:5] != 0)[0]
    return out


test_extras = rows(
    fused(with_sink, WITH_LSE, learnable_sink=(4,)),
    fused(
        with_prefix,
        **dict.fromkeys(("key_shared_prefix", "value_shared_prefix"), (1, 2, 3, 8)),
        actual_shared_prefix_len=ints(2),
        atten_mask=mask(5, 9),
    ),
    fused(
        padded,
        {"next_tokens": 0},
        atten_mask=mask(5, 7),
        actual_seq_lengths=ints(2, 4),
        actual_seq_lengths_kv=ints(3, 5),
        query_padding_size=ints(1),
        kv_padding_size=ints(2),
    ),
    fused(lambda q, k, v, _: attention(q, k, v)[0], query=Q1, actual_seq_lengths=ints(7, 0)),
    fused(
        lambda q, k, v, *_: from_bnsd(
            attention(to_bnsd(q, "BSH", 4), *([x[:, -4:] for x in unpaged(y, TABLE, [10, 3], 2)] for y in (k, v)))[0],
            "BSH",
        ),
        {"input_layout": "BSH", "block_size": 4, "pre_tokens": 4},
        *((2, 1, 32), (5, 4, 16)),
        block_table=TABLE,
        actual_seq_lengths_kv=ints(10, 3),
    ),
)

# For each antiquant mode: the shape of a scale, and the shape in which it broadcasts to the cache.
SCALES = {0: ((1, 2, 1, 8),) * 2, 1: ((1, 2, 7), (2, 1, 7, 1)), 2: ((2,), (2, 1, 1)), 3: ((2, 2, 7), (2, 2, 7, 1))}
SCALES |= {4: ((5, 4), (5, 1, 4, 1)), 5: ((5, 2, 4), (5, 2, 4, 1))}


def dequantised(*modes):
    is_paged = modes[0] > 3

    def oracle(q, k, v, k_scale, k_offset, v_scale, v_offset, *_):
        pair = [
            (x + offset.reshape(SCALES[mode][1])) * scale.reshape(SCALES[mode][1])
            for x, scale, offset, mode in zip((k, v), (k_scale, v_scale), (k_offset, v_offset), modes, strict=True)
        ]
        return attention(q, *([unpaged(x, TABLE, [10, 3], 2) for x in pair] if is_paged else pair), scale=0.125)[0]

    attrs = {"key_antiquant_mode": modes[0], "value_antiquant_mode": modes[1], "scale": 0.125, "block_size": 4}
    given = {
        f"{cache}_antiquant_{kind}": SCALES[mode][0]
        for cache, mode in zip(("key", "value"), modes, strict=True)
        for kind in ("scale", "offset")
    }
    given |= {"block_table": TABLE, "actual_seq_lengths_kv": ints(10, 3)} if is_paged else {}
    return fused(oracle, attrs, Q1, int8(5, 2, 4, 8) if is_paged else int8(*KV), **given)


test_quantised_caches = rows(
    *(dequantised(mode, mode) for mode in range(6)),
    dequantised(0, 1),
    fused(
        lambda q, k, v, scale: attention(q, k * scale[0, :, None, :, None], v * scale[1, :, None, :, None])[0],
        {"antiquant_mode": 1},
        *(Q1, int8(*KV)),
        antiquant_scale=(2, 2, 7),
    ),
)


def statistics(q, k, bias=0.0):
    scores = q @ k.repeat(2, -3).swapaxes(-1, -2) * 0.5 + bias
    peak = scores.max(-1, keepdims=True)
    return [x.repeat(8, -1) for x in (peak, np.exp(scores - peak).sum(-1, keepdims=True))]


def training(layout, bias=lambda *_: np.zeros((1, 4, 5, 7)), attrs=None, **given):
    """`bias` gives what is added to the scaled scores, from the `given` inputs."""

    def oracle(q, k, v, *others):
        q, k, v = (
            to_bnsd(x.swapaxes(0, 1), "BSH", n) if layout == "SBH" else to_bnsd(x, layout, n)
            for x, n in ((q, 4), (k, 2), (v, 2))
        )
        added = np.broadcast_to(bias(*others), (2, 4, 5, 7))
        return *statistics(q, k, added), np.zeros((0, 0, 0, 0)), placed(attention(q, k, v, added, scale=0.5)[0])

    def placed(x):
        return from_bnsd(x, "BSH").swapaxes(0, 1) if layout == "SBH" else from_bnsd(x, layout)

    shapes = {name: placed(np.zeros(x)).shape for name, x in (("query", Q), ("key", KV), ("value", (2, 2, 7, 4)))}
    attrs = {"head_num": 4, "input_layout": layout, "scale_value": 0.5} | (attrs or {})
    return named(ge.FlashAttentionScore, shapes | given, oracle, **attrs)


def hiding(hidden):
    return np.where(hidden, -np.inf, 0)


def after_prefix(_, prefix):
    return hiding(CAUSAL[2:7, :7] & (np.arange(7) >= prefix.reshape(2, 1, 1, 1)))


def training_packed(**attrs):
    def oracle(q, k, v, *ends):
        parts = [statistics(q[a].swapaxes(0, 1), k[b].swapaxes(0, 1)) for a, b in (np.s_[:3, :5], np.s_[3:, 5:])]
        placed = (lambda x: x.swapaxes(0, 1)) if attrs else (lambda x: x.reshape(-1, 4, 8))
        both = [np.concatenate([placed(part[which]) for part in parts]) for which in range(2)]
        return *both, np.zeros((0, 0, 0, 0)), packed(q, k, v, *ends, scale=0.5)[0]

    given = {"query": (7, 4, 8), "key": (9, 2, 8), "value": (9, 2, 8)}
    given |= {"actual_seq_qlen": ints(3, 7), "actual_seq_kvlen": ints(5, 9)}
    return named(ge.FlashAttentionScore, given, oracle, head_num=4, input_layout="TND", scale_value=0.5, **attrs)


test_training = rows(
    *(training(layout) for layout in ("BSH", "SBH", "BSND")),
    training("BNSD", lambda pse: pse * 0.5, {"over": FLOATS}, real_shift=(2, 4, 1, 7)),
    training("BNSD", lambda pse: pse, {"pse_type": 0}, real_shift=(1, 4, 5, 7)),
    training("BNSD", hiding, atten_mask=mask(2, 4, 5, 7) & ~np.eye(5, 7, dtype=bool)),
    training("BSH", lambda hidden: hiding(hidden[2:7, :7]), {"sparse_mode": 3}, atten_mask=COMPRESSED),
    training("BSH", after_prefix, {"sparse_mode": 6}, atten_mask=np.zeros((3072, 2048), bool), prefix=ints(6, 4)),
    training_packed(),
    training_packed(softmax_out_layout="same_as_input"),
)


@pytest.mark.parametrize(
    ("key", "attrs", "error", "message"),
    [
        (24, {}, ShapeError, "divides head_num"),
        (16, {"keep_prob": 0.5}, UnsupportedError, "dropout is random"),
        (16, {"sparse_mode": 7}, UnsupportedError, "sparse_mode=7"),
    ],
)
def test_training_refuses_by_name(key, attrs, error, message):
    query, key = np.zeros((1, 3, 32), np.float16), np.zeros((1, 3, key), np.float16)
    with pytest.raises(error, match=message):
        compute(lambda q, k: ge.FlashAttentionScore(q, k, k, head_num=4, input_layout="BSH", **attrs), query, key)


def over_named_sizes(**attrs):
    builder = GraphBuilder()
    q, k = (
        builder.create_input(index, data_type=DataType.DT_FLOAT, shape=["batch", tokens, width])
        for index, (tokens, width) in enumerate((("queries", 32), ("keys", 16)))
    )
    causal_mask = builder.create_const(CAUSAL) if attrs else None
    node = PFA(q, k, k, atten_mask=causal_mask, num_heads=4, num_key_value_heads=2, **attrs)._value.node
    return op_for(node), node


@pytest.mark.filterwarnings("ignore:.*the prototype lists")
@pytest.mark.parametrize(("attrs", "splits"), [({}, "bgrs"), ({"sparse_mode": 3}, "bgr")])
def test_heads_split_and_so_do_queries_that_no_band_places(attrs, splits):
    op, node = over_named_sizes(**attrs)
    found = factoring(op, [x and x.type for x in node.inputs], [x.type for x in node.outputs])
    assert {factor for factor, role in found.roles.items() if role is Role.PASSES} == set(splits)
    assert found.stated({"g": 1}) == {"num_heads": [2], "num_key_value_heads": [1]}


@pytest.mark.filterwarnings("ignore:.*the prototype lists")
@pytest.mark.parametrize("attrs", [{"sparse_mode": 2}, {"sparse_mode": 3}, {"sparse_mode": 4, "pre_tokens": 1}])
def test_a_band_over_named_sizes_is_spelt_out(attrs, rng):
    op, node = over_named_sizes(**attrs)
    assert op.decompose(Expansion(node), *op.operands(node.inputs)) is not None
    for queries, keys in ((3, 5), (5, 3)):
        q, k = random(rng, (2, queries, 32), np.float32), random(rng, (2, keys, 16), np.float32)
        check_decomposition(node, [q, k, k, None, CAUSAL, *[None] * 7], 2e-5)
