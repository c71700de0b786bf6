"""`check` warns of reductions that the ranks alone show to be surplus or missing."""

import functools

import numpy as np
import pytest

import ge_builder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from ge_builder.parallel import Weight
from tests.support import shardings, styles
from tests.support.shardings import GRID, WORLD, F, H, Rank, T
from tests.support.weightless import GPT2, LLAMA, sample_graphs

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
SHAPES = {"up": (H, F), "down": (F, H), "bias": (H,), "experts": (4, H, H), "layers": (4 * H, H)}
UP, DOWN, BIAS, EXPERTS, LAYERS = (Weight(shape, DataType.DT_FLOAT, name=name) for name, shape in SHAPES.items())


def warnings_of(body, size=2, groups=None):
    ranks = [Rank(rank, size) for rank in range(size)]
    report = ge_builder.check([p.b.build_and_reset([body(p, p.input(T, H))]) for p in ranks], groups=groups)
    assert report.ok
    return [finding.message for finding in report.warnings if finding.kind == "sum"]


def partial(p, x, plain=False):
    up, down = (p.w("up", H, F), p.w("down", F, H)) if plain else (UP, DOWN)
    return ge.Relu(x @ p.b.create_const(up[:, p.span(F)])) @ p.b.create_const(down[p.span(F)])


def norm(p, x):
    return ge.RmsNorm(x, p.w("gamma", H)).y


def row_product(p, x, product, bias, **options):
    const = p.b.create_const
    return product(
        ge.Relu(x @ const(UP[:, p.span(F)])), const(DOWN[p.span(F)]), None if bias is None else const(bias), **options
    )


def masked_lookup(p):
    own = p.span(F)
    local = p.input(T, dtype=np.int64) - own.start
    clamped = ge.ClipByValue(local, 0, own.stop - own.start - 1)
    return ge.Gather(p.b.create_const(DOWN[own]), clamped) * ge.Equal(local, clamped).astype(np.float32)[:, None]


def plain_layers(p, x, last):
    x = x + p.sum(partial(p, norm(p, x), plain=True))
    return norm(p, x + last(partial(p, norm(p, x), plain=True)))


WRONG = {
    "summed twice": (lambda p, x: p.sum(p.sum(x)), "same on all ranks"),
    "summed after a norm": (lambda p, x: p.sum(norm(p, p.gather(x))), "same on all ranks"),
    "scattered": (lambda p, x: p.scatter(p.sum(x) @ p.w("w", H, H)), "same on all ranks"),
    "a constant": (lambda p, x: x + p.sum(p.b.create_const(p.w("bias", H))), "same on all ranks"),
    "an output": (lambda p, x: ge.Reshape(partial(p, x) * p.k(2), [-1]), "reaches an output"),
    "a norm": (lambda p, x: norm(p, x + partial(p, x)), "it reaches RmsNorm"),
    "an activation": (lambda p, x: p.sum(ge.Gelu(partial(p, x))), "is not linear"),
    "a bias": (lambda p, x: p.sum(partial(p, x) + p.b.create_const(BIAS)), "every rank holds"),
    "a residual": (lambda p, x: p.sum(partial(p, y := p.sum(x)) + y), "every rank holds"),
    "a product's bias": (lambda p, x: p.sum(row_product(p, x, ge.MatMul, BIAS)), "every rank holds"),
    "a fused bias": (lambda p, x: row_product(p, x, ge.MatmulAllReduce, BIAS, group=WORLD), "every rank holds"),
    "a lookup times a mask": (lambda p, x: norm(p, masked_lookup(p)), "is not linear"),
    "plain arrays": (functools.partial(plain_layers, last=lambda y: y), "it reaches RmsNorm"),
}
RIGHT = {
    "inputs may differ": lambda p, x: p.sum(norm(p, x) @ p.w("w", H, H)),
    "a fused bias on one rank": lambda p, x: row_product(p, x, ge.MatmulAllReduce, None if p.r else BIAS, group=WORLD),
    "a summed lookup": lambda p, x: norm(p, p.sum(masked_lookup(p))),
    "a mean": lambda p, x: p.sum(p.sum(x)) / p.k(p.n),
    "a mean by a factor": lambda p, x: ge.Muls(p.sum(p.sum(x)), value=1 / p.n),
    "a share": lambda p, x: p.sum(p.sum(x) * p.k(1 / p.n)),
    "a count of ranks": lambda p, x: x / p.sum(p.b.create_const(np.ones(1, np.float32))),
    "a maximum": lambda p, x: p.sum(p.sum(x), "max"),
    "each rank's slice": lambda p, x: p.sum(p.sum(x)[p.r : p.r + 1]),
    "columns": lambda p, x: ge.Gelu(x @ p.b.create_const(UP[:, p.span(F)])),
    "experts": lambda p, x: ge.Gelu(x @ p.b.create_const(EXPERTS[p.r])),
    "experts in one matrix": lambda p, x: ge.Gelu(p.sum(x) @ p.b.create_const(LAYERS[p.r * H : p.r * H + H])),
    "an ensemble": lambda p, x: norm(p, x + partial(p, x, plain=True)),
    "a bias on one rank": lambda p, x: p.sum(partial(p, x) + p.b.create_const(BIAS) if p.r else partial(p, x)),
    "a bias that may be divided": lambda p, x: p.sum(partial(p, x) + p.w("bias", H)),
    "a divided residual": lambda p, x: p.sum(partial(p, y := p.sum(x)) + y / p.k(p.n)),
    "a gate": lambda p, x: p.sum(partial(p, x) * ge.Sigmoid(x)),
    "gathered terms": lambda p, x: ge.Gelu(ge.ReduceSum(p.gather(partial(p, x)[None]), [0])),
    "plain arrays": lambda p, x: plain_layers(p, x, p.sum),
}


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_sum_warns_once(name, size):
    body, words = WRONG[name]
    (message,) = warnings_of(body, size)
    assert words in message and ".py:" in message


@pytest.mark.parametrize("name", RIGHT)
def test_what_may_be_right_does_not_warn(name):
    assert warnings_of(RIGHT[name], 3) == []


def test_a_value_is_the_same_within_its_group_only():
    assert warnings_of(lambda p, x: p.sum(p.sum(x, group=f"tp{p.r // 2}"), group=f"dp{p.r % 2}"), 4, GRID) == []
    assert warnings_of(lambda p, x: p.sum(p.sum(x, group=f"tp{p.r // 2}")), 4, GRID) == []
    (message,) = warnings_of(lambda p, x: p.sum(p.sum(x), group=f"dp{p.r % 2}"), 4, GRID)
    assert message.startswith("ranks 0-3") and "multiplies it by 2" in message


@pytest.mark.parametrize(
    ("config", "scope"), [(LLAMA, "embed"), (LLAMA, "layers.0.attn"), (LLAMA, "layers.1.mlp"), (GPT2, "h.0.mlp.down")]
)
def test_a_model_that_lacks_an_all_reduce_warns_with_its_scope(config, scope):
    (warning,) = ge_builder.check(sample_graphs(config, 2, unreduced=scope)[1]).warnings
    assert warning.kind == "sum" and f"({scope}" in warning.message


@pytest.mark.slow
@pytest.mark.parametrize(("module", "names"), [(shardings, shardings.SHARDINGS), (styles, styles.STYLES)])
def test_no_right_sharding_warns(module, names):
    for name, (_, _, sizes, _) in names.items():
        _, ranks, options = module.graphs(name, sizes[-1])
        assert [x for x in ge_builder.check(ranks, groups=options.get("groups")).warnings if x.kind == "sum"] == []
