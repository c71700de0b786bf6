import numpy as np

from ge_builder.es import all as ge
from tests.ops.attention_oracle import CAUSAL, attention, from_bnsd, packed, to_bnsd, unpaged
from tests.support.operators import FLOATS, Fixed, case, random, rows

F32, F16 = (np.float32,), (np.float16,)
PFA, IFA, FIAS = ge.PromptFlashAttention, ge.IncreFlashAttention, ge.FusedInferAttentionScore
COMPRESSED = Fixed(CAUSAL)
Q, Q1, KV = (2, 4, 5, 8), (2, 4, 1, 8), (2, 2, 7, 8)
GROUPED = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "BNSD"}


def ints(*values):
    return np.array(values, np.int64)


def mask(*shape, dtype=bool):
    return (np.random.default_rng(1).random(shape) < 0.4).astype(dtype)


def poisoned(shape, *lengths):
    """A BNSD cache with NaN past each batch's length."""

    def make(rng, dtype):
        cache = random(rng, shape, dtype)
        for batch, length in enumerate(lengths):
            cache[batch, :, length:] = np.nan
        return cache

    return make


def prefill(inputs, *, sees=None, over=F32, **attrs):
    """A BNSD row whose inputs are the first of PromptFlashAttention's."""

    def oracle(q, k, v, pse=None, hidden=None, *lengths):
        if hidden is not None:
            is_read = hidden.size and attrs.get("sparse_mode", 0) < 2
            hidden = hidden.reshape(-1, 1, *hidden.shape[-2:]) if is_read else None
        return attention(q, k, v, pse, hidden, *lengths, scale=0.3, **({"sees": sees} if sees else {}))[0]

    return case(PFA, inputs, oracle, over=over, **attrs, scale_value=0.3, **GROUPED)


def in_layout(op, layout, query, cache, over=F32):
    first, last = layout.split("_")[0], layout.split("_")[-1]
    heads, kv_heads = query[1], cache[1]

    def oracle(q, k, v):
        k, v = (to_bnsd(x if op is PFA else x[0], first, kv_heads) for x in (k, v))
        return from_bnsd(attention(to_bnsd(q, first, heads), k, v)[0], last)

    query, cache = (from_bnsd(np.zeros(shape), first).shape for shape in (query, cache))
    cache = cache if op is PFA else [cache]
    attrs = {"input_layout": layout, "num_heads": heads, "num_key_value_heads": kv_heads % heads}
    return case(op, [query, cache, cache], oracle, over=over, output="attention_out" if op is FIAS else None, **attrs)


test_layouts = rows(
    in_layout(PFA, "BSH", Q, KV, FLOATS),
    in_layout(IFA, "BSH", Q1, KV, FLOATS),
    in_layout(FIAS, "BSH", Q, KV, FLOATS),
    *(in_layout(PFA, layout, Q, KV) for layout in ("BSND", "BNSD", "BNSD_BSND")),
    *(in_layout(IFA, layout, Q1, KV) for layout in ("BSND", "BNSD")),
    in_layout(FIAS, "BNSD_BSND", Q1, KV),
    in_layout(PFA, "BSH", Q, (2, 4, 7, 8)),
    in_layout(IFA, "BSH", Q1, (2, 4, 7, 8)),
    in_layout(PFA, "BSND", Q, (2, 1, 7, 8), (np.float64,)),
    in_layout(PFA, "BNSD", (1, 2, 300, 4), (1, 1, 3, 4)),
    in_layout(PFA, "BSH", Q, (2, 2, 0, 8)),
    in_layout(PFA, "BSH", (2, 4, 0, 8), KV),
    in_layout(IFA, "BSH", (0, 4, 1, 8), (0, 2, 7, 8)),
)

test_masks = rows(
    *(prefill([Q, KV, KV, None, mask(*shape)], sparse_mode=1) for shape in ((5, 7), (2, 5, 7), (1, 1, 5, 7))),
    *(prefill([Q, KV, KV, None, mask(5, 7, dtype=t)], sparse_mode=1, over=F16) for t in (np.int8, np.uint8, *F16)),
    *(prefill([Q, KV, KV, None, Fixed(np.ones((5, 7), t))], sparse_mode=1) for t in (bool, np.float16)),
    *(prefill([Q, KV, KV, None, np.ones((5, 7), t)], sparse_mode=1, inner_precise=2) for t in (bool, np.float16)),
    *(prefill([Q, KV, KV, None, mask(*shape)], sparse_mode=1) for shape in ((16, 32), (2, 16, 7), (1, 1, 5, 16))),
    prefill([Q, KV, KV, None, COMPRESSED], sees=lambda i, j, d: j <= i),
    prefill([Q, KV, KV, None, np.zeros((0, 0), bool)]),
    prefill([Q, KV, KV], pre_tokens=1, next_tokens=0),
    prefill([Q, KV, KV, None, mask(5, 7)], sees=lambda i, j, d: j <= i),
    prefill([Q, KV, KV, None, mask(5, 7)], sees=lambda i, j, d: i - 1 <= j <= i + 2, pre_tokens=1, next_tokens=2),
    prefill([Q, KV, KV, None, COMPRESSED], sees=lambda i, j, d: j <= i, sparse_mode=2, next_tokens=3),
    prefill([Q, KV, KV, None, COMPRESSED], sees=lambda i, j, d: j <= i + d, sparse_mode=3, over=FLOATS),
    prefill([(2, 4, 9, 8), KV, KV, None, CAUSAL[None]], sees=lambda i, j, d: j <= i + d, sparse_mode=3),
    prefill(
        [Q, KV, KV, None, COMPRESSED, ints(3, 5), ints(7, 4)],
        sees=lambda i, j, d: i + d - 2 <= j <= i + d - 1,
        sparse_mode=4,
        pre_tokens=2,
        next_tokens=-1,
    ),
    prefill([Q, KV, KV, (1, 4, 6, 9)], over=FLOATS),
    prefill([Q, KV, KV, (2, 4, 5, 7), mask(2, 1, 5, 7), None, ints(6, 2)], sparse_mode=1),
    case(
        PFA,
        [(1, 1, 4), (1, 2, 4), (1, 2, 4), None, np.array([[0, 2**-13]], np.float16)],
        lambda q, k, v, _, m: attention(q[None], k[None], v[None], m[None, None] * -10000)[0][0],
        over=F32,
        num_heads=1,
        sparse_mode=1,
    ),
)

test_lengths = rows(
    prefill([Q, KV, KV, None, None, ints(2, 0)]),
    prefill([Q, KV, KV, None, None, ints(3), ints(4)]),
    prefill([Q, KV, KV, None, None, None, ints(0)]),
    prefill([Q, KV, KV, None, COMPRESSED, None, ints(0)], sparse_mode=3),
    prefill([poisoned(Q, 2, 5), *[poisoned(KV, 0, 6)] * 2, None, None, ints(2, 5, 99), ints(0, 6, 99)], over=FLOATS),
    prefill(
        [(1, 4, 3, 8), *[poisoned((1, 2, 9, 8), 5)] * 2, None, COMPRESSED, None, ints(5)],
        sees=lambda i, j, d: j <= i + d,
        sparse_mode=3,
    ),
)


def tnd(mode, sees, **attrs):
    return case(
        FIAS,
        [(9, 4, 8), [(12, 2, 8)], [(12, 2, 8)], None, COMPRESSED if mode else None, ints(3, 3, 7, 8), ints(5, 6, 9, 9)],
        lambda q, k, v, _, __, *ends: packed(q, k[0], v[0], *ends, sees=sees),
        over=F32,
        sparse_mode=mode,
        softmax_lse_flag=True,
        **attrs | GROUPED | {"input_layout": "TND"},
    )


test_packed = rows(
    tnd(0, lambda i, j, d: True),
    tnd(2, lambda i, j, d: j <= i),
    tnd(3, lambda i, j, d: j <= i + d),
    tnd(4, lambda i, j, d: abs(i + d - j) <= 1, pre_tokens=1, next_tokens=1),
)


def decode(query, caches, *, over=F32, layout="BNSD", block_size=0, **given):
    """A row of IncreFlashAttention; `given` holds the optional inputs under short names."""
    order = ("pse", "mask", "lengths", *[""] * 5, "scale", "offset", "table", "padding")

    def oracle(q, keys, values, pse, hidden, lengths, *others):
        scale, offset, table, padding = others[5:]
        pair = []
        for which, tensors in enumerate((keys, values)):
            if table is None:
                batches = [x for tensor in tensors for x in to_bnsd(tensor, layout, 2)]
            else:
                batches = unpaged(tensors[0], table, lengths, 2)
            if scale is not None:
                shape = (2, 1, 8) if scale.size > 2 else ()
                shift = 0 if offset is None else offset[which].reshape(shape)
                batches = [(x + shift) * scale[which].reshape(shape) for x in batches]
            pair.append(batches)
        hidden = None if hidden is None else hidden.reshape(len(hidden), -1, 1, hidden.shape[-1])
        padding = None if padding is None or table is not None else max(padding.item(), 0)
        out, _ = attention(to_bnsd(q, layout, 4), *pair, pse, hidden, None, lengths, padding=padding, scale=0.25)
        return from_bnsd(out, layout)

    inputs = [query, caches, caches, *map(given.get, order)]
    attrs = GROUPED | {"input_layout": layout, "block_size": block_size, "scale_value": 0.25}
    return case(IFA, inputs, oracle, over=over, **attrs)


def int8(*shape):
    return lambda rng, _: random(rng, shape, np.int8)


TABLE = np.array([[4, 0, 2], [1, -1, 99]], np.int32)
test_decode = rows(
    decode((1, 4, 1, 8), [poisoned((1, 2, 9, 8), 4)], lengths=ints(4), over=FLOATS),
    decode((1, 4, 1, 8), [(1, 2, 9, 8)], lengths=ints(0)),
    decode((1, 1, 32), [(1, 9, 16)], lengths=ints(0), layout="BSH"),
    decode(Q1, [poisoned(KV, 7, 3)], lengths=ints(7, 3), over=FLOATS),
    *(decode(Q1, [KV], mask=mask(*shape)) for shape in ((2, 7), (2, 1, 7), (2, 1, 1, 7), (2, 4, 1, 7))),
    decode(Q1, [KV], pse=(2, 4, 1, 7), lengths=ints(5, 6)),
    decode(Q1, [(1, 2, 3, 8), (1, 2, 6, 8)], over=FLOATS),
    decode((2, 1, 32), [(1, 3, 16), (1, 6, 16)], lengths=ints(2, 5), mask=mask(2, 1, 1, 6), layout="BSH"),
    decode(Q1, [KV], lengths=ints(2, 5), padding=ints(1), mask=mask(2, 7)),
    decode(Q1, [KV], lengths=ints(2, 5), padding=ints(-3)),
    decode(Q1, [(5, 4, 16)], lengths=ints(10, 3), padding=ints(1), table=TABLE, block_size=4),
    decode(Q1, [(5, 4, 16)], lengths=ints(10, 3), table=TABLE, block_size=4, over=FLOATS),
    decode(Q1, [(5, 2, 4, 8)], lengths=ints(12, 0), table=TABLE, block_size=4, mask=mask(2, 1, 1, 12)),
    decode((2, 1, 32), [(5, 4, 16)], lengths=ints(4), table=TABLE, block_size=4, layout="BSH"),
    decode(Q1, [(5, 4, 16)], lengths=ints(0, 0), table=TABLE, block_size=4),
    decode(Q1, [int8(*KV)], scale=(2,), over=FLOATS),
    *(decode(Q1, [int8(*KV)], scale=s, offset=s, lengths=ints(3, 6)) for s in ((2, 16), (2, 2, 8), (2, 2, 1, 8))),
    decode(Q1, [int8(5, 4, 16)], scale=(2, 16), lengths=ints(10, 3), table=TABLE, block_size=4),
)


def fused(query, hidden, sees, **attrs):
    def oracle(q, k, v, _, hidden, __, lengths):
        full = hidden.reshape(-1, 1, query[2], 7) if hidden is not None and hidden.size < CAUSAL.size else None
        return attention(q, k[0], v[0], None, full, None, lengths, sees=sees, scale=0.5)

    inputs = [query, [KV], [KV], None, hidden, None, ints(7, 4)]
    return case(FIAS, inputs, oracle, over=F16, **attrs, scale=0.5, softmax_lse_flag=True, **GROUPED)


test_fused = rows(
    fused(Q, mask(5, 7), lambda i, j, d: True),
    fused(Q, COMPRESSED, lambda i, j, d: j <= i + d, sparse_mode=3),
    fused(Q, COMPRESSED, lambda i, j, d: j <= i, sparse_mode=2),
    fused(Q1, COMPRESSED, lambda i, j, d: True, sparse_mode=2),
    fused(Q1, mask(2, 7), lambda i, j, d: True, next_tokens=0),
    fused(Q1, None, lambda i, j, d: True, sparse_mode=3),
    case(FIAS, [Q, [KV], [KV]], lambda *_: np.zeros(0), over=F16, output="softmax_lse", **GROUPED),
    case(
        FIAS,
        [Q1, [KV], [KV], None, None, None, ints(0)],
        lambda q, k, v, *_: attention(q, k[0], v[0], kv_lengths=[0], no_key=-3.4e38),
        over=F32,
        softmax_lse_flag=True,
        **GROUPED,
    ),
)


def quantised(scale, offset):
    def oracle(q, k, v, *others):
        out = from_bnsd(attention(to_bnsd(q, "BSH", 4), to_bnsd(k, "BSH", 2), to_bnsd(v, "BSH", 2))[0], "BSH")
        return np.clip(np.rint(out * scale.ravel() + (0 if offset is None else offset.ravel())), -128, 127)

    inputs = [(2, 5, 32), (2, 7, 16), (2, 7, 16), *[None] * 7, scale, offset]
    return case(PFA, inputs, oracle, over=F16, num_heads=4, num_key_value_heads=2)


test_int8_output = rows(
    quantised(np.array([90], np.float32), None),
    quantised(np.array([3], np.float16), np.array([-2], np.float16)),
    quantised(np.arange(32, dtype=np.float32).reshape(4, 8), np.linspace(-9, 9, 32, dtype=np.float32)),
    case(
        PFA,
        [(1, 1, 4), (1, 1, 4), np.array([[[0.5, 1.5, 2.5, -0.5]]], np.float16), *[None] * 7, np.ones(1, np.float32)],
        lambda *_: np.array([[[0, 2, 2, 0]]]),
        over=F16,
        num_heads=1,
    ),
)
