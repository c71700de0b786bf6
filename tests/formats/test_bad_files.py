"""Damaged, foreign and oddly saved files."""

import codecs
import gzip
import random
import re
from pathlib import Path

import onnx
import pytest

import ge_builder
from ge_builder import formats
from ge_builder.error import FormatError
from ge_builder.formats import Detail, TextFormat
from ge_builder.formats.difference import difference
from ge_builder.formats.drawing import drawing
from ge_builder.formats.folded_drawing import folded_drawing
from ge_builder.formats.listing import description, listing
from ge_builder.formats.notebook import graph_html
from ge_builder.formats.schema import ModelDef
from ge_builder.graph import DumpFormat, Graph
from tests.support import ge_graphs

READ_TEXT = [DumpFormat.kTxt, DumpFormat.kOnnx]


def content_of(name, file_format):
    graph = ge_graphs.build(name)
    if file_format == "air":
        graph.save_to_air("good.air")
        return Path("good.air").read_bytes()
    return graph.dump_to_stream(file_format).encode()


def load(content):
    Path("the.file").write_bytes(content)
    return ge_builder.load("the.file")


def refused(content, cause):
    with pytest.raises(FormatError, match=rf"the\.file: .*{cause}"):
        load(content)


STANDARD = onnx.helper.make_model(onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "g", [], []))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (codecs.BOM_UTF8 + b"\r\n ", "empty"),
        (b'{"server_count": "1"}', "not a GE graph file"),
        (b"name: a YAML file\n", "not a GE graph file"),
        (b"graph {\n  1 + 1\n}", "line 2 is not protobuf text"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a GE graph file"),
        (gzip.compress(b"graph {}", mtime=0), "gzip"),
        (STANDARD.SerializeToString(), "standard ONNX"),
        (str(STANDARD).encode(), "standard ONNX"),
        (b'graph("g"):\n', "write-only"),
        (b'graph {\n  name: "g"\n  op { id: many }\n}', "line 3: id can't be many"),
        (b"graph { " + b"x { " * 100, "nested"),
        (b'node { name: "a" op: "Placeholder" }', "not a GE graph file"),
    ],
)
def test_a_foreign_file_is_named_for_what_it_is(content, cause):
    refused(content, cause)


@pytest.mark.parametrize(
    ("path", "cause"), [("absent.air", "No such file"), (".", "directory"), ("/dev/zero", "device")]
)
def test_what_is_no_file_is_refused(path, cause):
    with pytest.raises(FormatError, match=cause):
        ge_builder.load(path)


@pytest.mark.parametrize("file_format", ["air", *READ_TEXT])
def test_a_truncated_file_is_refused(file_format):
    content = content_of("features/features", file_format)
    # Where the cuts fall depends on the checkout's path, which the file holds; one stretch is cut at every byte.
    for length in (*range(100, len(content) - 1000, 499), *range(1500, 2100)):
        refused(content[:length], "truncated")


@pytest.mark.parametrize("file_format", READ_TEXT)
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: codecs.BOM_UTF8 + text,
        lambda text: text.decode().replace("\n", "\r\n").encode("utf-16"),
        lambda text: "\n# 模型 {\n".encode() + text.replace(b"  ", b"\t").rstrip(),
        lambda text: re.sub(rb"\s*\n\s*", b" ", text).replace(b" {", b": {"),
    ],
)
def test_a_dump_reads_the_same_as_editors_save_it(file_format, resave):
    content = content_of("if/if", file_format)
    assert load(resave(content)).dump_to_stream(file_format) == load(content).dump_to_stream(file_format)


def set_input(graph, node, edge):
    return lambda model: model.graph[graph].op[node].input.__setitem__(0, edge)


def call(graph, node, name):
    return lambda model: model.graph[graph].op[node].subgraph_name.append(name)


def call_each_other(model):
    model.graph[0].op[2].ClearField("subgraph_name")
    call(1, 2, "else_g")(model)
    call(2, 2, "then_g")(model)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (set_input(0, 2, "ghost:0"), 'no node "ghost"'),
        (set_input(0, 2, "cond"), "lacks the output's index"),
        (set_input(0, 2, "cond:3"), "cond has 1 outputs"),
        (set_input(0, 2, "If_0:0"), "cycle: If_0"),
        (lambda model: model.graph[0].op[0].input.append("If_0:-1"), "cycle"),
        (lambda model: model.graph[0].output.append("ghost:0"), "output list"),
        (lambda model: model.graph.pop(), '"else_g", which the file does not hold'),
        (call(1, 2, "if"), "cycle"),
        (call_each_other, "cycle"),
        (lambda model: setattr(model.graph[0].op[1], "name", "cond"), 'several nodes named "cond"'),
        (lambda model: setattr(model.graph[2], "name", "then_g"), 'several graphs named "then_g"'),
        (lambda model: model.graph[0].op[2].ClearField("type"), 'no type: "If_0"'),
        (lambda model: model.graph[0].op[1].output_desc[0].shape.dim.append(-7), "x: .* is not a shape"),
        (lambda model: model.ClearField("graph"), "no graph"),
        (lambda model: setattr(model.attr["_ge_builder_format"], "i", 2), "format 2.*upgrade"),
    ],
)
def test_a_broken_graph_is_refused_with_its_cause(damage, cause):
    model = ModelDef.FromString(content_of("if/if", "air"))
    damage(model)
    refused(model.SerializeToString(), cause)


def test_a_ge_onnx_dump_of_a_later_format_is_refused():
    refused(content_of("add/add", DumpFormat.kOnnx).replace(b'value: "1"', b'value: "2"'), "format 2")


def test_a_failed_load_from_air_leaves_the_graph_as_it_was():
    graph = Graph("kept")
    with pytest.raises(RuntimeError, match=r"use ge_builder\.load"):
        graph.load_from_air(ge_graphs.add().dump_to_file(DumpFormat.kTxt))
    assert graph.name == "kept"


def mutated(content, file_format, pick):
    if file_format == "air":
        changed = bytearray(content)
        changed[pick.randrange(len(changed))] = pick.choice([0, 1, 2, 0x7F, 0xFF, pick.randrange(256)])
        return bytes(changed)
    lines = content.splitlines()
    valued = [index for index, line in enumerate(lines) if b": " in line]
    for index in pick.sample(valued, pick.randint(1, 4)):
        odd = pick.choice([b"0", b"-1", b"-2", b"3", b"99999999999", b'""', b'"\\377"', b"nan", b"FLOATS", b"DT_BF16"])
        lines[index] = pick.choice([b"", lines[index] * 2, lines[pick.choice(valued)], lines[index].split()[0] + odd])
    return b"\n".join(lines)


@pytest.mark.parametrize("file_format", ["air", *READ_TEXT])
def test_a_fuzzed_file_is_refused_or_can_be_shown_and_saved(file_format):
    pick, outcomes = random.Random(0), set()
    contents = [content_of(name, file_format) for name in ("features/features", "if/if", "swapped/rank0")]
    for _ in range(120):
        try:
            graph = load(mutated(pick.choice(contents), file_format, pick))._graph
        except FormatError:
            outcomes.add("refused")
            continue
        outcomes.add("loaded")
        assert list(listing(graph)) and drawing(graph)
        assert (
            folded_drawing(graph) and description(graph) and graph_html(graph) and not difference(graph, graph.copy())
        )
        assert all(list(formats.dump_text(graph, text, Detail.WEIGHTS)) for text in TextFormat)
    assert outcomes == {"refused", "loaded"}
