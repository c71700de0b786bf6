"""`show` and `diff` on graphs of many layers, with and without scopes."""

import json
import random

import numpy as np
import pytest

import ge_builder
from ge_builder.es import GraphBuilder, name_scope
from ge_builder.es import all as op
from ge_builder.formats.difference import difference
from ge_builder.formats.folding import Repeat, fold, span, walk
from ge_builder.graph import DumpFormat
from tests.cli.test_show_and_convert import invoke
from tests.support.environment import shared
from tests.support.graphs import graph_of
from tests.support.stacks import HIDDEN, ROWS, WIDTH, saved, stack

X = np.ones((4, 4), np.float32)


def repeats(graph):
    """The outermost repeats' names."""
    return [item.name for item in fold(graph._graph).items if isinstance(item, Repeat)]


def scrambled(graph, seed=0):
    """The graph with no scopes and other names, and with its nodes in a random order, as another tool may save it."""
    random.Random(seed).shuffle(graph._graph.nodes)
    for number, node in enumerate(graph._graph.nodes):
        node.name, node.scope = f"n{number}", ""
    graph._graph.edited()
    graph.save_to_air("scrambled.air")
    return ge_builder.load("scrambled.air")


def changes(old, new):
    return difference(old._graph, new._graph)


def test_show_leads_with_the_summary_and_prints_equal_layers_once():
    output = invoke("show", saved("g.air", size=2))
    summary, nodes = output.split("\n\n")
    assert summary.startswith("operators: ") and invoke("show", "g.air", "--summary") == summary + "\n"
    assert f"\nweights: {2 * HIDDEN * (128 + 30 * WIDTH) + 8} bytes" in summary  # the 8 are GatherV2's axis
    assert f"\ncaches: {2 * 30 * ROWS * HIDDEN} bytes" in summary and "variables:" not in summary
    assert "\n 30 times HcomAllReduce sum " in summary and summary.endswith(" layers.0-29.mlp")
    assert " layers.0-29: 30 times like layers.0\n" in nodes and nodes.count("= Relu(") == 1
    assert "x2=0.up: float16[16,32]" in nodes
    assert invoke("show", "g.air", "--flat").count("= Relu(") == 30


def test_show_takes_one_scope_and_names_those_that_exist():
    output = invoke("show", saved("g.air"), "--scope", "layers.1")
    assert output.count("= Relu(") == 1 and "x2=1.up" in output and f"weights: {4 * HIDDEN * WIDTH} bytes" in output
    assert invoke("show", "g.air", "--scope", "1.mlp").count(" = ") == 3
    assert "30 times like" in invoke("show", "g.air", "--scope", "layers.0-29")
    assert 'did you mean "layers.7"? It has layers.0-29' in invoke("show", "g.air", "--scope", "layer.7", status=1)


def test_show_s_json_has_every_node_and_the_repeats():
    found = json.loads(invoke("show", saved("g.air", size=2), "--json"))
    assert found["summary"]["caches"] == {"count": 30, "bytes": 2 * 30 * ROWS * HIDDEN, "complete": True}
    assert [x["bytes"] for x in found["summary"]["collectives"]] == [2 * ROWS * HIDDEN] * 30
    [graph] = found["graphs"]
    assert [x["attrs"] for x in graph["nodes"] if x["op_type"] == "Muls"] == [{"value": 0.5}] * 30
    assert graph["repeats"] == [{"name": "layers.0-29", "scopes": [f"layers.{k}" for k in range(30)], "exact": True}]
    assert "graphs" not in json.loads(invoke("show", "g.air", "--json", "--summary"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gelu": [10]}, ["layers.0-9", "layers.11-29"]),
        ({"scale": lambda k: 1.0 + (k == 20)}, ["layers.0-19", "layers.21-29"]),
        ({"gelu": range(0, 30, 2)}, ["layers.0-29"]),
        ({"gelu": range(5, 30, 6)}, ["layers.0-29"]),
        ({"scoped": False}, ["block.0-29"]),
    ],
)
def test_layers_fold_only_where_they_are_equal(options, expected):
    graph = stack(**options)
    assert repeats(graph) == expected
    tree = fold(graph._graph)
    computing = [node.name for node in graph._graph.nodes if not node.is_structural or node.is_input]
    assert sorted(node.name for node in tree.nodes) == sorted(computing)
    for repeat in (item for item in walk(tree) if isinstance(item, Repeat)):
        assert len({tuple(node.op_type for node in scope.nodes) for scope in repeat.scopes}) == 1


def test_many_layers_that_each_have_their_own_attribute_fold_and_say_so():
    output = invoke("show", saved("g.air", 40, scale=lambda k: 1 / (k + 1)))
    assert "layers.0-39: 40 times like layers.0, but with other attributes or constants" in output


def test_layers_are_found_in_a_file_of_any_order_and_by_folders_in_names():
    assert repeats(scrambled(stack())) == ["block.0-29"]
    graph = stack()
    for node in graph._graph.nodes:
        node.name, node.scope = f"{node.scope.replace('.', '_', 1).replace('.', '/')}/{node.name}", ""
    assert repeats(graph) == ["layers_0-29"]


def test_span():
    assert span(f"h.{k}.mlp" for k in (0, 1, 2, 4)) == "h.0-2,4.mlp"
    assert span(["a.1", "b.2", "c"]) == "a.1 ... c" and span(["a.1", "a.1"]) == "a.1"


@pytest.mark.parametrize("scoped", [True, False])
def test_one_changed_layer_is_a_few_lines_though_every_later_name_differs(scoped):
    saved("a.air", size=2, scoped=scoped)
    saved("b.air", size=2, scoped=scoped, gelu=[7], unsummed=[3])
    lines = invoke("diff", "a.air", "b.air", status=1).splitlines()
    assert [line.split(":")[0] for line in lines if line[:2] in ("- ", "+ ")] == [
        f"- HcomAllReduce_{2 + 3 * 8 + 6}",
        f"- Relu_{2 + 7 * 8 + 4}",
        f"+ Gelu_{2 + 7 * 8 + 3}",
    ]
    assert len(lines) <= 8 and ("in layers.7.mlp" in lines) == scoped and lines[-1] == "nodes: 2 removed, 1 added"


def test_a_change_in_every_layer_is_printed_once():
    lines = changes(stack(), stack(scale=lambda k: 0.5 if k == 4 else 2.0))
    assert lines[0] == "in layers.0-3,5-29, 29 times" and len(lines) == 4 and lines[-1] == "nodes: 29 changed"
    assert "value=0.5" in lines[1] and "value=2" in lines[2]


def test_names_scopes_order_and_format_are_no_difference():
    assert changes(stack(), scrambled(stack())) == changes(stack(), stack(name="blocks")) == []
    assert "same structure" in invoke("diff", saved("g.air"), stack().dump_to_file(DumpFormat.kOnnx))
    assert "same structure" in invoke("diff", *[shared("fixtures/ge/if/if.air")] * 2)


def test_every_moved_edge_is_a_difference():
    old, choice = stack(4), random.Random(0).choice
    for position, node in enumerate(old._graph.nodes):
        for slot, source in ((slot, x) for slot, x in enumerate(node.inputs) if x):
            new = stack(4)._graph
            earlier = [x for other in new.nodes[:position] for x in other.outputs if x.name != source.name]
            if others := [x for x in earlier if x.type == source.type]:
                new.nodes[position].inputs[slot] = choice(others)
                new.edited()
                assert difference(old._graph, new), (node.name, slot)


def test_constants_outputs_and_the_order_of_collectives_count():
    def reduced(order):
        def build(x):
            sums = {kind: op.HcomAllReduce(x, reduction=kind, group="g") for kind in order}
            return sums["sum"] - sums["max"]

        return graph_of(build, X)

    assert "order differs" in changes(reduced(["sum", "max"]), reduced(["max", "sum"]))[0]
    assert "x2=3" in changes(graph_of(lambda x: x * 2.0, X), graph_of(lambda x: x * 3.0, X))[2]
    assert changes(graph_of(lambda x: [-x, op.Relu(x)], X), graph_of(lambda x: [op.Relu(x), -x], X))


def test_a_change_in_a_subgraph_is_found():
    old, new = (ge_builder.load(shared("fixtures/ge/if/if.air")) for _ in range(2))
    [add] = [node for node in new._graph.all_nodes() if node.op_type == "Add"]
    add.inputs[1] = add.inputs[0]
    assert changes(old, new)[0] == 'in graph "then_g"'


def test_a_scope_that_is_entered_again_is_listed_whole():
    builder = GraphBuilder()
    x = builder.create_input(0, data_type=np.float32, shape=[4])
    for k in range(200):
        with name_scope("outer" if k % 2 else "inner"):
            x = op.Adds(x, value=float(k))
    assert len(fold(builder.build_and_reset([x])._graph).nodes) == 201
