"""Graphs with the fused all-to-alls, the barrier and expert parallelism, and what NumPy says of them.

The data are small whole numbers and halves, so every result is exact in float16, whatever the order of a sum.
"""

import numpy as np

from ge_builder.es import all as ops
from tests.support.collectives import WORLD, Case

H, K, LOCAL = 32, 2, 3


def whole(rng, *shape):
    return rng.integers(-2, 3, shape).astype(np.float16)


def cases(size):
    rng = np.random.default_rng(size)
    yield _with_matmuls(size, rng)
    yield _with_grouped_matmuls(size, rng)
    for version in ("", "V2"):
        yield experts(size, rng, version)
    yield _special_experts(size, rng)


def _with_matmuls(size, rng):
    shapes = (2 * size, 4), (4, 3 * size), (3 * size,), (4 * size, 5)
    inputs = [[whole(rng, *shape) for shape in shapes] for _ in range(size)]

    def function(rank, x, up, bias, down):
        x = ops.DistributeBarrier(x, group=WORLD, world_size=size)
        return [
            ops.MatmulAlltoAll(x, up, bias, group=WORLD, world_size=size),
            *ops.AlltoAllMatmul(x, down, group=WORLD, world_size=size),
        ]

    expected = []
    for rank, own in enumerate(inputs):
        columns = np.vstack([np.split(x @ up + bias, size, 1)[rank] for x, up, bias, _ in inputs])
        rows = np.hstack([np.split(x, size)[rank] for x, *_ in inputs])
        expected.append([columns, rows @ own[3], rows])
    return Case("matmuls with all-to-alls", function, inputs, expected)


def _with_grouped_matmuls(size, rng):
    counts = rng.integers(0, 3, (size, size, 2))  # from a rank, to a rank, for its expert
    shapes = (2, 4, 5), (2, 3, 5), (3, 4), (4, 2)
    inputs = [[whole(rng, own.sum(), 4), *(whole(rng, *shape) for shape in shapes)] for own in counts]

    def function(rank, x, up, down, mm_x, mm_weight):
        out, back = counts[rank].ravel().tolist(), counts[:, rank].ravel().tolist()
        common = {"group": WORLD, "ep_world_size": size}
        there = ops.AlltoAllvGroupedMatMul(
            x, up, None, None, mm_x, mm_weight, **common, send_counts=out, recv_counts=back, permute_out_flag=True
        )
        y = ops.GroupedMatMulAlltoAllv(
            there.gmm_y, down, **common, send_counts=back, recv_counts=out, trans_gmm_weight=True
        )
        return [*there, *y]

    blocks = [np.split(own[0], sent.cumsum()[:-1]) for own, sent in zip(inputs, counts, strict=True)]
    expected = []
    for rank, (_, up, _, mm_x, mm_weight) in enumerate(inputs):
        arrived = [np.vstack([own[2 * rank + expert] for own in blocks]) for expert in range(2)]
        products = np.vstack([rows @ weight for rows, weight in zip(arrived, up, strict=True)])
        back = [rows @ inputs[e // 2][1][e % 2] @ inputs[e // 2][2][e % 2].T for e, rows in enumerate(blocks[rank])]
        expected.append([products, mm_x @ mm_weight, np.vstack(arrived), np.vstack(back), np.float16([])])
    return Case("grouped matmuls with all-to-alls", function, inputs, expected)


def tokens_of(rng, count, experts):
    """Tokens, their experts and the weights."""
    ids = np.array([rng.permutation(experts)[:K] for _ in range(count)], np.int32).reshape(count, K)
    return [whole(rng, count, H), ids, np.float32(rng.integers(1, 4, (count, K)) / 2)]


def layout(rank, size, **others):
    return {"group_ep": WORLD, "ep_world_size": size, "ep_rank_id": rank, "moe_expert_num": LOCAL * size, **others}


def layer(x, ids, weights, w, version, attrs, mask=None, **local):
    sent = getattr(ops, f"MoeDistributeDispatch{version}")(x, ids, x_active_mask=mask, **attrs)
    expand_x, _, index, counts, received, *_ = sent
    (y,) = ops.GroupedMatmul(
        [expand_x], [w], [], [], [], [], [], counts, None, 1, split_item=3, group_type=0, group_list_type=1
    )
    combine = getattr(ops, f"MoeDistributeCombine{version}")
    return combine(y, ids, index, received, weights, x_active_mask=mask, **local, **attrs), sent


def experts(size, rng, version):
    """In the second version the ranks have different numbers of tokens, and the first has none."""
    counts = [2 * rank for rank in range(size)] if version and size > 1 else [4] * size
    inputs = [[*tokens_of(rng, count, LOCAL * size), whole(rng, LOCAL, H, H)] for count in counts]
    matrices = np.concatenate([own[3] for own in inputs])

    def function(rank, *operands):
        y, sent = layer(*operands, version, layout(rank, size, global_bs=max(counts) * size if version else 0))
        return [y, sent.expand_x, sent.expert_token_nums]

    expected = []
    for rank, (x, ids, weights, _) in enumerate(inputs):
        arrived = [np.vstack([own[0][(own[1] == LOCAL * rank + e).any(1)] for own in inputs]) for e in range(LOCAL)]
        rows = np.vstack([*arrived, np.zeros((max(counts) * size * K - sum(map(len, arrived)), H), np.float16)])
        y = np.einsum("tk,th,tkhn->tn", weights, x, matrices[ids]).astype(np.float16)
        expected.append([y + np.float16(0), rows, np.int64([len(own) for own in arrived])])
    return Case(f"dispatch and combine{version}", function, inputs, expected)


def _special_experts(size, rng):
    routed, shapes = LOCAL * size, [(LOCAL, H, H), (9, H), (2,), (2,), (2, H)]
    inputs = [
        [*tokens_of(rng, 9, routed + 4), rng.random((9, K)) < 0.8, *(whole(rng, *shape) for shape in shapes)]
        for _ in range(size)
    ]

    def function(rank, x, ids, weights, mask, w, shared, first, second, v):
        attrs = layout(rank, size, zero_expert_num=1, copy_expert_num=1, const_expert_num=2)
        constants = {"const_expert_alpha_1": first, "const_expert_alpha_2": second, "const_expert_v": v}
        return layer(x, ids, weights, w, "V2", attrs, mask, shared_expert_x=shared, ori_x=x, **constants)[0]

    expected = []
    for x, ids, weights, mask, _, shared, first, second, v in inputs:
        results = [x @ w for own in inputs for w in own[4]] + [0 * x, x]
        results = np.stack(results + [a * x + b * row for a, b, row in zip(first, second, v, strict=True)])
        y = shared + np.einsum("tk,tkh->th", weights * mask, results[ids, np.arange(9)[:, None]])
        expected.append([y.astype(np.float16)])
    return Case("masked tokens, and experts that need no rank", function, inputs, expected)
