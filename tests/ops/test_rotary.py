import numpy as np
import pytest

from ge_builder.error import PortabilityWarning, ShapeError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from tests.support.graphs import graph_of, run
from tests.support.operators import assert_close, case, random, rows

PARTNERS = {0: [4, 5, 6, 7, 0, 1, 2, 3], 1: [1, 0, 3, 2, 5, 4, 7, 6], 2: [2, 3, 0, 1, 6, 7, 4, 5]}
X, TABLE = (2, 3, 4, 8), (1, 3, 1, 8)


def rotary(x, cos, sin, mode=0):
    """Each element is paired with another, and the first of a pair gets the minus sign."""
    if mode == 3:
        return rotary(x[..., [0, 2, 4, 6, 1, 3, 5, 7]], cos, sin)
    return x * cos + x[..., PARTNERS[mode]] * np.sign(np.arange(8) - PARTNERS[mode]) * sin


def quarter_turn(_, dtype):
    return (np.eye(8)[:, PARTNERS[2]] * np.sign(np.arange(8) - PARTNERS[2])).astype(dtype)


def both(mode):
    return lambda q, k, cos, sin: (rotary(q, cos, sin, mode), rotary(k, cos, sin, mode))


def looked_up(sections, mode):
    """Heads of 12, of which the first 8 are rotated."""

    def oracle(positions, query, key, cache):
        rows = [positions] * 4 if positions.ndim == 1 else [positions[k] for k in range(3) for _ in range(sections[k])]
        pair = [0, 1, 2, 3, 0, 1, 2, 3] if mode == 0 else [0, 0, 1, 1, 2, 2, 3, 3]
        cos, sin = (np.stack([cache[rows[k], first + k] for k in pair], -1)[:, None] for first in (0, 4))
        heads = [x.reshape(3, -1, 12) for x in (query, key)]
        return [np.concatenate([rotary(x[..., :8], cos, sin, mode), x[..., 8:]], -1).reshape(3, -1) for x in heads]

    positions = np.array([[4, 0, 2], [1, 1, 3], [0, 5, 4]])
    inputs = [positions if any(sections) else positions[0], (3, 48), (3, 24), (6, 8)]
    attrs = {"numQHeads": 4, "numKHeads": 2, "headSize": 12, "mropeSection": sections, "isNeoxStyle": mode == 0}
    return case(ge.RopeWithSinCosCache, inputs, oracle, **attrs)


test_rows = rows(
    *(looked_up(sections, mode) for sections in ([0, 0, 0], [1, 2, 1]) for mode in (0, 1)),
    case(ge.RotaryMul, [X, TABLE, TABLE], rotary),
    case(ge.RotaryMul, [(2, 4, 3, 8), (2, 1, 3, 8), (2, 1, 3, 8)], rotary),
    case(ge.RotaryMul, [(3, 8), (8,), (3, 8)], rotary, over=(np.float64,)),
    *(case(ge.RotaryPositionEmbedding, [X, TABLE, TABLE], lambda *a, m=m: rotary(*a, m), mode=m) for m in range(4)),
    case(ge.RotaryPositionEmbedding, [(0, 8), (8,), (8,)], lambda *a: rotary(*a, 1), over=(np.float32,), mode=1),
    case(ge.ApplyRotaryPosEmb, [X, (2, 3, 2, 8), TABLE, TABLE], both(0)),
    case(ge.ApplyRotaryPosEmb, [X, X, (2, 1, 1, 8), (2, 1, 1, 8)], both(1), layout=2, rotary_mode="interleave"),
    case(ge.ApplyRotaryPosEmb, [X, (2, 1, 4, 8), (2, 1, 4, 8), (2, 1, 4, 8)], both(2), layout=3, rotary_mode="quarter"),
    case(ge.ApplyRotaryPosEmb, [(3, 4, 8), (3, 3, 8), (3, 1, 8), (3, 1, 8)], both(0), layout=4),
    case(
        ge.ApplyRotaryPosEmb,
        [(2, 3, 4, 12), (2, 3, 2, 12), TABLE, TABLE],
        lambda q, k, *tables: [np.concatenate([rotary(x[..., :8], *tables), x[..., 8:]], -1) for x in (q, k)],
    ),
    case(ge.InterleaveRope, [X, (2, 1, 4, 8), (2, 1, 4, 8)], lambda *a: rotary(*a, 3)),
    case(ge.RotaryPositionEmbedding, [X, TABLE, TABLE, quarter_turn], lambda x, c, s, _: rotary(x, c, s, 2)),
)


def test_apply_rotary_writes_into_variables():
    rng = np.random.default_rng(0)
    q, k, cos, sin = (random(rng, shape, np.float32) for shape in (X, X, TABLE, TABLE))
    builder = GraphBuilder()
    variables = [builder.create_variable(index, f"v{index}", value=x) for index, x in enumerate((q, k))]
    with pytest.warns(PortabilityWarning, match="D is 8, and A2 takes only 128"):
        rotated = ge.ApplyRotaryPosEmb(*variables, builder.create_const(cos), builder.create_const(sin))
    reads = [ge.Identity(variable) for variable in variables]
    for read in reads:
        builder.add_control_dependency(read, [rotated.ref_query])
    for actual, before in zip(run(builder.build_and_reset(reads)), (q, k), strict=True):
        assert_close(actual, rotary(before, cos, sin))


@pytest.mark.parametrize(
    ("call", "x", "table", "message"),
    [
        (ge.RotaryMul, X, (1, 3, 1, 4), "r1 .* as wide as the whole last axis"),
        (ge.RotaryMul, X, (1, 2, 1, 8), "does not broadcast"),
        (ge.RotaryMul, (2, 7), (7,), "multiple of 2"),
        (lambda *a: ge.RotaryPositionEmbedding(*a, mode=2), (2, 6), (6,), "multiple of 4"),
        (lambda x, *a: ge.ApplyRotaryPosEmb(x, x, *a, layout=3), X, TABLE, r"N = 1 in layout 3 \(BNSD\)"),
    ],
)
def test_wrong_shapes_raise_at_the_call(call, x, table, message):
    with pytest.raises(ShapeError, match=message):
        graph_of(call, *(np.zeros(shape, np.float16) for shape in (x, table, table)))


@pytest.mark.parametrize(
    ("call", "x", "table", "message"),
    [
        (ge.RotaryPositionEmbedding, (1, 896), (1, 896), "less than 896"),
        (lambda *a: ge.RotaryPositionEmbedding(*a, mode=2), X, TABLE, "takes only 0 and 1"),
        (lambda *a: ge.RotaryPositionEmbedding(*a, mode=1), X, (2, 3, 1, 8), "the same for every batch and head"),
        (lambda *a: ge.RotaryPositionEmbedding(*a, mode=1), (40, 3, 25, 8), TABLE, r"B \* N is 1000"),
        (lambda x, *a: ge.ApplyRotaryPosEmb(x, x, *a, layout=2), (1, 1, 1, 128), (1, 1, 1, 128), "layout is 2"),
        (lambda x, *a: ge.ApplyRotaryPosEmb(x, x, *a), (2, 1, 1, 64), (1, 1, 1, 64), "a row for each$"),
        (ge.InterleaveRope, X, (2, 1, 4, 8), "takes only 64$"),
    ],
)
def test_board_limits_warn(call, x, table, message):
    with pytest.warns(PortabilityWarning, match=message):
        graph_of(call, *(np.zeros(shape, np.float16) for shape in (x, table, table)))
