"""Read a model: its opsets, inputs and outputs."""

from __future__ import annotations

import warnings

import onnx
from google.protobuf.message import DecodeError

from ge_builder.error import FormatError, PortabilityWarning
from ge_builder.formats.standard_onnx.editor import OnnxEditor
from ge_builder.formats.standard_onnx.problems import Refusal, damaged, printable, quoted
from ge_builder.formats.standard_onnx.raising import raise_fused
from ge_builder.formats.standard_onnx.tensors import declared_type
from ge_builder.formats.standard_onnx.walk import Conversion, Frame, opsets_of
from ge_builder.ir import Graph
from ge_builder.ops.inference.infer import infer_graph

_OLDEST_OPSET = 7
"""Before it, operators broadcast by attributes. onnx's version converter rewrites those."""


def read_standard_onnx(content: memoryview, folder: str) -> Graph:
    model = onnx.ModelProto()
    try:
        model.ParseFromString(content)  # type: ignore[arg-type]
    except (DecodeError, UnicodeError):
        raise FormatError("it starts like standard ONNX, but is truncated or damaged") from None
    return convert_model(model, folder)


def convert_model(model: onnx.ModelProto, folder: str) -> Graph:
    if not model.graph.output:
        raise damaged("it has no graph with outputs")
    if not model.opset_import and model.ir_version >= 3:
        raise damaged("it names no opset, so it may be truncated")
    opset, newest = opsets_of(model).get("", _OLDEST_OPSET if model.opset_import else 1), onnx.defs.onnx_opset_version()
    if opset > newest:
        raise FormatError(f"it is standard ONNX of opset {opset}, and onnx knows up to {newest}; pip install -U onnx")
    with warnings.catch_warnings(action="ignore", category=PortabilityWarning):  # a run gives them, at the kept nodes
        graph = _convert(_upgraded(model, opset) if opset < _OLDEST_OPSET else model, folder)
        infer_graph(graph, strict=False)
    graph.folder = folder
    return graph


def _upgraded(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    from onnx import version_converter

    try:
        onnx.checker.check_model(model)
        return version_converter.convert_version(model, _OLDEST_OPSET)
    except Exception as error:  # its C++ raises errors of many classes
        cause = printable(str(error).strip().partition("\n")[0])
        raise FormatError(f"it is standard ONNX of opset {opset}, which onnx can't upgrade: {cause}") from None


def _convert(model: onnx.ModelProto, folder: str) -> Graph:
    conversion, source = Conversion(model, folder), model.graph
    g = OnnxEditor(printable(source.name) or "graph", conversion.names)
    frame = Frame(conversion, g, opsets_of(model))
    stored = {x.name for x in source.initializer} | {x.values.name for x in source.sparse_initializer}
    fed = [x for x in source.input if x.name not in stored]
    names = [conversion.names.claim(printable(x.name) or "input") for x in fed]
    for index, (declared, name) in enumerate(zip(fed, names, strict=True)):
        try:
            x, size_names = declared_type(declared.type)
            frame.values[declared.name] = g.feed(index, x, name, size_names)
        except Refusal as refusal:
            readers = sorted({printable(node.op_type) for node in source.node if declared.name in node.input})
            subject = f"input {quoted(declared.name)}" + f" of {', '.join(readers)}" * bool(readers)
            conversion.problems.add(subject, str(refusal))
            frame.values[declared.name] = None
    results = frame.run_graph(source)
    conversion.problems.raise_any()
    g.set_outputs([value for value in results if value is not None])
    g.remove_dead()
    raise_fused(g)
    g.graph.edited()
    return g.graph
