"""The source text of ES functions and of the modules that hold them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ge_builder._source import GENERATED_MARK
from ge_builder.codegen.signature import FunctionSpec, Parameter

_IMPORTS = """\
from collections.abc import Sequence as _Sequence
from typing import NamedTuple as _NamedTuple
from typing import cast as _cast

from ge_builder.es._call import Derived as _Derived
from ge_builder.es._call import call as _call
from ge_builder.es._outputs import several_outputs as _several_outputs
from ge_builder.es.graph_builder import GraphBuilder
from ge_builder.es.tensor_holder import TensorHolder
from ge_builder.es.tensor_like import TensorLike
from ge_builder.graph import DataType, Graph, Tensor
from ge_builder.graph._arguments import Ints as _Ints
from ge_builder.ops.registry import prototype as _prototype
"""
_DEFINITIONS = f"""
{GENERATED_MARK} = True
_Holders = list[TensorHolder]
"""
BANNER = """\
# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""


def docstring(text: str, indent: str = "    ") -> str:
    """`text` as a docstring, whatever characters it holds."""
    unprintable = {ord(c): " " for c in set(text) if not c.isprintable() and c != "\n"}
    text = text.translate(unprintable).strip().replace("\\", "\\\\")
    if '""' in text or text.endswith('"'):
        text = text.replace('"', '\\"')
    lines = [line.rstrip() for line in text.split("\n")]
    body = "\n".join(indent + line if line and k else line for k, line in enumerate(lines))
    return f'{indent}"""{body}' + (f'\n{indent}"""' if len(lines) > 1 else '"""')


def _tuple(parameters: Sequence[Parameter]) -> str:
    return f"({', '.join(parameter.name for parameter in parameters)}{',' if len(parameters) == 1 else ''})"


def header_source(signature: FunctionSpec) -> str:
    start, end = f"def {signature.name}(", f") -> {signature.returns}:"
    header = start + ", ".join(signature.parameters) + end
    return header if len(header) <= 120 else "\n".join([start, *(f"    {p}," for p in signature.parameters), end])


def function_source(signature: FunctionSpec, doc: str, proto_source: str) -> str:
    """One function, after the class of its results if it has several. `proto_source` evaluates to its prototype."""
    attrs = ", ".join(f'"{ir_name}": {parameter.name}' for ir_name, parameter in signature.attrs.items())
    arguments = [proto_source, _tuple(signature.inputs), f"{{{attrs}}}"]
    if signature.builder:
        arguments.append(f"builder={signature.builder.name}")
    if signature.counts:
        arguments.append(f"counts={_tuple(signature.counts)}")
    if signature.subgraphs:
        arguments.append(f"subgraphs={_tuple(signature.subgraphs)}")
    call = f"_call({', '.join(arguments)})"
    start = f"{header_source(signature)}\n{docstring(doc)}\n    return"
    if len(signature.fields) < 2:
        return f"{start} _cast({_unshadowed(signature.returns)}, {call})\n"
    # A field may well be called `count` or `index`, and then hides the tuple's method.
    fields = "".join(
        f"    {field.name}: {_unshadowed(field.annotation)}{'  # type: ignore[assignment]' * hasattr((), field.name)}\n"
        for field in signature.fields
    )
    doc = f'"""The outputs of `{signature.name}`."""'
    result_class = f"@_several_outputs\nclass {signature.returns}(_NamedTuple):\n    {doc}\n\n{fields}"
    return f"{result_class}\n\n{start} {signature.returns}(*{call})\n"


def _unshadowed(annotation: str) -> str:
    """An annotation that still works where a parameter or a field is called `list`."""
    return annotation.replace("list[TensorHolder]", "_Holders")


def module_source(doc: str, functions: Iterable[str], imports: str = "") -> str:
    return "\n\n".join([f"{BANNER}{docstring(doc, '')}\n\n{_IMPORTS}{imports}{_DEFINITIONS}", *functions])


def exported_names(signature: FunctionSpec) -> list[str]:
    return [signature.proto.name, *([signature.returns] if len(signature.fields) > 1 else [])]


ALSO_EXPORTED = {
    "ctypes": "import ctypes",
    "os": "import os",
    "List": "from typing import List  # noqa: UP035",
    "Optional": "from typing import Optional",
    "Union": "from typing import Union",
    "GraphBuilder": "from ge_builder.es.graph_builder import GraphBuilder",
    "TensorHolder": "from ge_builder.es.tensor_holder import TensorHolder",
    "TensorLike": "from ge_builder.es.tensor_like import TensorLike",
    **{name: f"from ge_builder.graph import {name}" for name in ("DataType", "Format", "Graph", "Tensor")},
}
"""A star import from one of GE's packages brings these in too, and programs rely on it."""


def package_source(doc: str, modules: dict[str, list[str]]) -> str:
    """A module that gathers the names of each of `modules`."""
    imports = ["import typing as _typing", *ALSO_EXPORTED.values(), "from ge_builder.es import _packages"]
    for module, names in modules.items():
        imports.append("".join([f"from {module} import (\n", *(f"    {name},\n" for name in names), ")"]))
    exported = [*ALSO_EXPORTED, *(name for names in modules.values() for name in names)]
    listing = "".join(f'    "{name}",\n' for name in exported)
    extension = "if not _typing.TYPE_CHECKING:\n    __getattr__ = _packages.extend(__name__)\n"
    return "\n\n".join([BANNER + docstring(doc, ""), "\n".join(imports), f"__all__ = [\n{listing}]", extension])
