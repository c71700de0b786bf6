"""A rank's graph that is copied from another rank's is the one that the plan gives it."""

import contextlib

import pytest

import ge_builder
from ge_builder.compiler.partition import templates
from ge_builder.error import ShardingError
from tests.partition.test_random import OPTIONS, random_graph
from tests.support.partitioned import decoder

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")


def described(graph):
    def attr(x):
        return (x.origin or x.read().tolist(), x.shape) if hasattr(x, "origin") else x

    return [
        (node.name, [x and x.name for x in node.inputs], {name: attr(x) for name, x in node.attrs.items()})
        for node in graph._graph.nodes
    ]


def assert_as_if_built_alone(graph, count, **options):
    copied = list(map(described, ge_builder.partition(graph, count, **options)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(templates, "_kind", lambda plan, place: place.rank)
        assert copied == list(map(described, ge_builder.partition(graph, count, **options)))


@pytest.mark.parametrize(
    ("settings", "count", "options"),
    [
        ({"fused": True, "bias": True}, 7, {}),
        ({"heads": 6, "kv_heads": 3, "norm_across": True}, 12, {}),
        ({"tokens": 13, "batch": 2}, 10, {"sequence": True, "data": 2}),
        ({"tokens": 12, "experts": 8}, 4, {"experts": True}),
        ({"tokens": 12, "experts": 4}, 12, {"sequence": True, "fused": True, "pipeline": 2}),
    ],
)
def test_decoders(settings, count, options):
    assert_as_if_built_alone(decoder(**settings), count, **options)


@pytest.mark.parametrize("first", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in (24, 48))])
def test_random_graphs(first):
    compared = 0
    for seed in range(first, first + 24):
        with contextlib.suppress(ShardingError):
            assert_as_if_built_alone(random_graph(seed)[0], (6, 8, 14)[seed % 3], **OPTIONS[seed // 4 % len(OPTIONS)])
            compared += 1
    assert compared >= 16
