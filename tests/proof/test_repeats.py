"""Layers that repeat are proved once, and a mistake in any one of them still shows."""

import numpy as np
import pytest

import ge_builder
from ge_builder.analysis.proof import prover
from ge_builder.error import GeError
from ge_builder.es import GraphBuilder, name_scope
from ge_builder.es import all as ge
from ge_builder.graph import Graph
from ge_builder.ir import TensorData
from ge_builder.ir.weights import origin_of
from ge_builder.ops.editing.editor import Editor
from ge_builder.parallel import Weight
from tests.support.partitioned import decoder, ids
from tests.support.weightless import LLAMA, sample_graphs

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
LAYERS, HIDDEN, WIDTH = 10, 6, 8


@pytest.fixture
def walked(monkeypatch):
    """The number of nodes in the one-rank graph of each claim that the proof goes through."""
    counts, decided = [], prover._decided

    def counting(claim, *others):
        counts.append(len(claim.reference.nodes))
        return decided(claim, *others)

    monkeypatch.setattr(prover, "_decided", counting)
    return counts


def deep_decoder(**settings):
    graph = decoder(layers=8, batch=3, **settings)
    for node in graph._graph.nodes:
        if node.is_variable:
            origin_of(node.attrs["value"], node.name)
    return graph


@pytest.mark.parametrize(
    ("count", "options"), [(3, {}), (2, {"sequence": True}), (4, {"data": 2}), (4, {"data": 2, "sequence": True})]
)
def test_a_deep_partition_is_proved_by_a_few_of_its_layers(walked, count, options):
    graph = deep_decoder(fused=True, bias=True)
    assert ge_builder.prove(graph, ge_builder.partition(graph, count, **options)).ok
    assert sum(walked) < len(graph._graph.nodes) / 4


def test_twice_the_layers_of_the_sample_take_no_more_formulas(walked):
    for layers in (8, 16):
        proof = ge_builder.prove(*sample_graphs(LLAMA | {"num_hidden_layers": layers}, 2))
        assert proof.ok
    assert len(walked) == 2 and walked[0] == walked[1]


def test_the_splits_of_every_layer_are_known():
    graph, ranks = stack(0, 1), [stack(rank, 2) for rank in range(2)]
    splits = ge_builder.prove(graph, ranks).splits(1)
    assert list(splits.values()).count("partial sum") == LAYERS


def array(name, *shape):
    return np.random.default_rng(list(name.encode())).normal(size=shape).astype(np.float32)


def weight(name, *shape):
    elements = array(name, *shape)
    return Weight(shape, np.float32, lambda region: elements[region], name=name)


def stack(rank, size, mistake=""):
    """Layer 7 makes the mistake."""
    b = GraphBuilder()
    x, share = b.create_input(0, data_type=np.float32, shape=[3, HIDDEN]), WIDTH // size
    for layer in range(LAYERS):
        wrong = mistake * (layer == 7)
        own = slice(rank * share, (rank + 1) * share)
        with name_scope(f"layers.{layer}"):
            x = ge.RmsNorm(x, b.create_const(weight(f"norm{layer}", HIDDEN)), epsilon=1.0 + (wrong == "attribute")).y
            h = x @ b.create_const(weight(f"up{layer - (wrong == 'weight')}", HIDDEN, WIDTH)[:, own])
            state = b.create_variable(layer, f"state{layer}", value=np.zeros((3, share), np.float32))
            h = ge.AssignAdd(state, ge.Tanh(h) * (0.25 if wrong == "number" else 0.5))
            y = h @ b.create_const(weight(f"down{layer}", WIDTH, HIDDEN)[slice(share) if wrong == "offset" else own])
            if size > 1 and wrong != "missing":
                y = ge.HcomAllReduce(y, reduction="sum", group="hccl_world_group")
            x = (y if wrong == "operand" else x) + y
    return b.build_and_reset([x])


@pytest.mark.parametrize("mistake", ["attribute", "weight", "number", "offset", "missing", "operand"])
def test_a_mistake_in_one_layer_is_refuted_there(mistake):
    proof = ge_builder.prove(stack(0, 1), [stack(rank, 2, mistake) for rank in range(2)])
    assert (proof.verdict, proof.node.scope) == ("refuted", "layers.7"), proof


def test_a_mistake_in_graphs_too_large_to_run_is_named_from_a_few_layers(walked, monkeypatch):
    monkeypatch.setattr(prover, "_MOST_NODES_RUN", 100)
    proof = ge_builder.prove(stack(0, 1), [stack(rank, 2, "missing") for rank in range(2)])
    assert (proof.verdict, proof.node.scope, len(walked)) == ("undecided", "layers.7", 1)
    assert "All-reduce" in proof.reason


def test_a_plain_copy_of_one_layers_weight_does_not_stand_for_the_others():
    def biased(is_copied):
        b = GraphBuilder()
        x = b.create_input(0, data_type=np.float32, shape=[3, 80])
        for layer in range(LAYERS):
            scale, bias = (b.create_const(weight(f"{name}{layer}", 80)) for name in ("scale", "bias"))
            x = ge.Tanh(x * scale + (array("bias0", 80) if is_copied else bias))
        return b.build_and_reset([x])

    assert ge_builder.prove(biased(False), [biased(False)]).ok
    assert ge_builder.prove(biased(False), [biased(True)]).verdict == "refuted"


def damaged(ranks, rng):
    """One edit, at the same place of one rank's graph or of all."""
    graphs = [rank._graph.copy() for rank in ranks]
    name = str(rng.choice([x.name for x in graphs[0].nodes if x.scope.startswith("layers") and not x.is_start]))
    kind, draws = rng.choice(["operand", "skip", "constant"]), rng.integers(1 << 30, size=2)
    for graph in graphs if rng.random() < 0.6 else graphs[-1:]:
        editor, node = Editor(graph), next((x for x in graph.nodes if x.name == name), None)
        if node is None:
            continue
        slots = [k for k, x in enumerate(node.inputs) if x]
        x = node.inputs[slot := slots[draws[0] % len(slots)]]
        before = graph.nodes[: graph.nodes.index(node)]
        alike = [y for other in before for y in other.outputs if y.type == x.type and y is not x][-6:]
        if kind == "skip" and x.type == node.outputs[0].type:
            editor.replace([node], [(node.outputs[0], x)], [])
        elif kind == "constant" and x.node.is_constant and x.type.value is not None:
            x.node.attrs["value"] = TensorData.of(np.roll(x.type.value, 1) if x.type.rank else x.type.value - 1)
        elif alike:
            editor.set_input(node, slot, alike[draws[1] % len(alike)])
        graph.edited()
    return [Graph._view(graph) for graph in graphs]


@pytest.mark.parametrize("seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in (1, 2))])
def test_a_damaged_graph_is_proved_by_its_layers_only_if_it_gives_the_same(seed):
    rng = np.random.default_rng(seed)
    graph = deep_decoder(**[{}, {"fused": True, "bias": True}, {"side_by_side": True}][seed % 3])
    ranks, feeds, failures = ge_builder.partition(graph, 2), [ids(3)], 0
    ((expected,),) = ge_builder.simulate([graph], [feeds])
    for _ in range(8 if seed == 0 else 30):
        wrong = damaged(ranks, rng)
        try:
            claim = prover.Claim(graph._graph, [x._graph for x in wrong], {}, {}, {})
            is_proved = prover._by_repeated_layers(claim, None) is not None
        except GeError:
            continue
        failures += not is_proved
        for (found,) in ge_builder.simulate(wrong, [feeds] * 2) if is_proved else ():
            np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-3, atol=1e-3)
    assert failures >= 4
