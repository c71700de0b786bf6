"""What `from_torch` makes of a module's inputs, weights, state and lines, and what it refuses."""

import inspect
import sys

import numpy as np
import pytest
import torch
from torch import nn

import ge_builder
from ge_builder.error import ArgumentTypeError, UnsupportedError
from ge_builder.es import all as ge
from ge_builder.importers.pytorch import progress, table
from tests.support.imported import assert_same, operators_of, run
from tests.support.processes import execute


def module_of(function):
    return type("Function", (nn.Module,), {"forward": staticmethod(function)})()


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 4), nn.Linear(4, 50, bias=False)
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(4, 4), nn.Tanh())])
        self.head.weight = self.embed.weight

    def forward(self, ids, *, scale, mask=None):
        hidden = self.blocks[0](self.embed(ids))
        return {"logits": self.head(hidden) * scale, "kept": hidden[:, -1] * mask.sum()}


def tied_graph(module):
    tokens, device = torch.export.Dim("tokens"), module.embed.weight.device
    ids, mask = torch.zeros(2, 3, dtype=torch.int64, device=device), torch.ones(3, device=device)
    sizes = {"ids": {0: torch.export.Dim("batch"), 1: tokens}, "scale": None, "mask": {0: tokens}}
    return ge_builder.from_torch(module, (ids,), {"scale": 0.5, "mask": mask}, dynamic_shapes=sizes)


def test_inputs_weights_scopes_and_lines():
    module = Tied()
    graph = tied_graph(module)
    nodes = {node.name: node for node in graph._graph.nodes}
    assert [str(node.outputs[0].type) for node in graph._graph.inputs] == ["int64[batch,tokens]", "float32[tokens]"]
    weights = {name: node.attrs["value"] for name, node in nodes.items() if name.endswith(("weight", "bias"))}
    assert list(weights) == ["embed.weight", "blocks.0.0.weight", "blocks.0.0.bias"]
    for name, data in weights.items():
        assert data.origin.sources[0].name == name
        assert np.shares_memory(data.array, module.get_parameter(name).detach().numpy())
    (tanh,) = (node for node in nodes.values() if node.op_type == "Tanh")
    assert (tanh.scope, tanh.source) == ("blocks.0.1", (__file__, line_of(Tied.forward, "self.blocks[0]")))

    ids, mask = torch.randint(50, (3, 7)), torch.rand(7)
    graph.save_to_air("tied.air")
    for each in (graph, ge_builder.load("tied.air")):
        for actual, expected in zip(run(each, ids, mask), module(ids, scale=0.5, mask=mask).values(), strict=True):
            assert_same(actual, expected)


def test_a_module_on_meta_has_no_weights():
    with torch.device("meta"):
        graph = tied_graph(Tied())
    data = graph.find_node_by_name("embed.weight")._node.attrs["value"]
    assert (data.shape, data.present) == ((50, 4), False)
    assert ge_builder.check([graph]).ok


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(1))
        self.register_buffer("seen", torch.zeros(4, 2), persistent=False)

    def forward(self, x):
        before = self.seen.clone()
        self.seen.index_copy_(0, self.count[None], x[None])
        self.count += 1
        return before, self.seen.sum(0) / self.count


@pytest.mark.parametrize("functional", [False, True])
def test_mutated_buffers_are_variables(session, functional):
    program = torch.export.export(Running(), (torch.zeros(2),))
    session.add_graph(0, ge_builder.from_torch(program.run_decompositions({}) if functional else program))
    module = Running()
    for x in torch.randn(3, 2):
        for actual, expected in zip(session.run_graph(0, [x.numpy()]), module(x), strict=True):
            assert_same(actual.numpy(), expected)
    assert session.get_variable("count") == 4


def test_a_mutated_input_is_written():
    graph, x = ge_builder.from_torch(module_of(lambda x: x[1:].mul_(2).sum()), (torch.ones(3),)), np.ones(3, "f")
    assert (run(graph, x), x.tolist(), operators_of(graph)["RefData"]) == ([4], [1, 2, 2], 1)


def test_a_size_that_is_derived_or_passed_as_a_number():
    half = torch.export.Dim("half")
    module = module_of(lambda x, n: x.view(-1, 2).sum(1) + torch.arange(x.shape[0] // 2) * n)
    graph = ge_builder.from_torch(module, (torch.ones(6), 3), dynamic_shapes=({0: 2 * half}, torch.export.Dim.DYNAMIC))
    assert_same(run(graph, x := torch.randn(10), np.int64(-5))[0], module(x, -5))


@torch.library.custom_op("importer_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, times: int, factor: float = 2.0) -> torch.Tensor:
    return x * times * factor


scaled.register_fake(lambda x, times, factor=2.0: torch.empty_like(x))


class Unconvertible(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout()

    def forward(self, x):
        y = scaled(x, 3).relu()
        z = torch.linalg.inv(y).exp()
        return self.drop(z), scaled(z, 1)


def test_one_error_lists_all_that_is_refused():
    with pytest.raises(UnsupportedError) as caught:
        ge_builder.from_torch(Unconvertible(), (torch.ones(2, 2),))
    first, second, last = (f"test_from_torch.py:{line_of(Unconvertible.forward, x)}" for x in ("y =", "z =", "return"))
    _, custom, inverse, dropout, advice = str(caught.value).splitlines()
    assert custom == f"  importer_tests.scaled.default at {first}, {last}: it has no converter"
    assert inverse.startswith(f"  aten.linalg_inv.default at {second}: ")
    assert dropout.startswith(f"  aten.dropout.default at {last} (drop): ") and ".eval()" in dropout
    assert "register_converter" in advice


def test_a_registered_converter(monkeypatch):
    monkeypatch.setitem(table.REGISTERED, "importer_tests.scaled", None)
    module = module_of(lambda x: scaled(x, x.shape[0]) + 1)

    def convert(converter):
        ge_builder.register_converter(torch.ops.importer_tests.scaled)(converter)
        return ge_builder.from_torch(module, (torch.ones(3, 2),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))

    graph = convert(lambda x, times, factor: x * ge.Cast(times, dst_type=np.float32) * factor)
    assert_same(run(graph, x := torch.randn(5, 2))[0], module(x))
    with pytest.raises(UnsupportedError, match=r"its converter gives float32\[.*\], and torch the shape"):
        convert(lambda x, *_: x[0])
    with pytest.raises(ArgumentTypeError, match="must give a TensorHolder"):
        convert(lambda *_: None)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: ge_builder.from_torch(torch.relu, (torch.ones(1),)), ArgumentTypeError, "takes a torch.nn.Module"),
        (lambda: ge_builder.from_torch(nn.ReLU()), ArgumentTypeError, "needs example inputs"),
        (lambda: ge_builder.from_torch(nn.Linear(2, 2), torch.ones(3)), UnsupportedError, "can't trace Linear"),
        (lambda: ge_builder.register_converter(torch.relu), ArgumentTypeError, "such as torch.ops.aten.add"),
    ],
)
def test_bad_arguments(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_only_a_long_import_shows_progress(monkeypatch, capsys):
    ge_builder.from_torch(nn.ReLU(), (torch.ones(1),))
    capsys.readouterr()
    for seconds, shown in ((1e9, ""), (0, "ReLU: converting ...\n")):
        monkeypatch.setattr(progress, "_QUIET_SECONDS", seconds)
        ge_builder.from_torch(nn.ReLU(), (torch.ones(1),))
        assert capsys.readouterr().err == shown


def test_without_torch_the_error_names_the_extra():
    program = """
import sys, ge_builder
ge_builder.from_transformers
assert "torch" not in sys.modules
sys.modules["torch"] = None
try:
    ge_builder.from_torch(None)
except ge_builder.GeError as error:
    assert "ge-builder[torch]" in str(error)
else:
    raise AssertionError
"""
    execute(sys.executable, "-c", program)
