"""The source text of ES functions and of the modules that hold them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ge_builder._source import GENERATED_MARK
from ge_builder.codegen.signature import Parameter, Signature

_IMPORTS = f"""\
from collections.abc import Sequence as _Sequence
from typing import NamedTuple as _NamedTuple
from typing import cast as _cast

from ge_builder.es._call import Derived as _Derived
from ge_builder.es._call import call as _call
from ge_builder.es.graph_builder import GraphBuilder
from ge_builder.es.tensor_holder import TensorHolder
from ge_builder.es.tensor_like import TensorLike
from ge_builder.graph import DataType, Graph, Tensor
from ge_builder.graph._arguments import Ints as _Ints
from ge_builder.ops.registry import prototype as _prototype

{GENERATED_MARK} = True
"""
BANNER = """\
# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""


def docstring(text: str, indent: str = "    ") -> str:
    """`text` as a docstring, whatever characters it holds."""
    text = "".join(c if c.isprintable() or c == "\n" else " " for c in text).strip().replace("\\", "\\\\")
    if '""' in text or text.endswith('"'):
        text = text.replace('"', '\\"')
    lines = [line.rstrip() for line in text.split("\n")]
    body = "\n".join(indent + line if line and k else line for k, line in enumerate(lines))
    return f'{indent}"""{body}' + (f'\n{indent}"""' if len(lines) > 1 else '"""')


def _tuple(parameters: Sequence[Parameter]) -> str:
    return f"({', '.join(parameter.name for parameter in parameters)}{',' if len(parameters) == 1 else ''})"


def function_source(signature: Signature, doc: str, proto_source: str) -> str:
    """One function, after the class of its results if it has several. `proto_source` evaluates to its prototype."""
    name = signature.proto.name
    attrs = ", ".join(f'"{ir_name}": {parameter.name}' for ir_name, parameter in signature.attrs.items())
    arguments = [proto_source, _tuple(signature.inputs), f"{{{attrs}}}"]
    if signature.builder:
        arguments.append(f"builder={signature.builder.name}")
    if signature.counts:
        arguments.append(f"counts={_tuple(signature.counts)}")
    if signature.subgraphs:
        arguments.append(f"subgraphs={_tuple(signature.subgraphs)}")
    call = f"_call({', '.join(arguments)})"
    header = f"def {name}({', '.join(signature.parameters)}) -> {signature.returns}:"
    if len(header) > 120:
        header = "".join(
            [f"def {name}(\n", *(f"    {p},\n" for p in signature.parameters), f") -> {signature.returns}:"]
        )
    if len(signature.fields) < 2:
        return f'{header}\n{docstring(doc)}\n    return _cast("{signature.returns}", {call})\n'
    fields = "".join(f"    {field}\n" for field in signature.fields)
    result_class = f'class {signature.returns}(_NamedTuple):\n    """The outputs of `{name}`."""\n\n{fields}'
    return f"{result_class}\n\n{header}\n{docstring(doc)}\n    return {signature.returns}(*{call})\n"


def module_source(doc: str, functions: Iterable[str], preamble: str = "") -> str:
    return "\n\n".join([f"{BANNER}{docstring(doc, '')}\n\n{_IMPORTS}{preamble}", *functions])


def exported_names(signature: Signature) -> list[str]:
    return [signature.proto.name, *([signature.returns] if len(signature.fields) > 1 else [])]


_ALSO_EXPORTED = {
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
    imports = [*_ALSO_EXPORTED.values()]
    for module, names in modules.items():
        imports.append("".join([f"from {module} import (\n", *(f"    {name},\n" for name in names), ")"]))
    exported = [*_ALSO_EXPORTED, *(name for names in modules.values() for name in names)]
    listing = "".join(f'    "{name}",\n' for name in exported)
    return f"{BANNER}{docstring(doc, '')}\n\n" + "\n".join(imports) + f"\n\n__all__ = [\n{listing}]\n"
