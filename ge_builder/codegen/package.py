"""Write declarations as an importable, typed package. Its modules load when a name in them is first used."""

from __future__ import annotations

import keyword
from collections.abc import Collection, Mapping
from pathlib import Path

from ge_builder._files import write_atomically
from ge_builder.codegen.functions import ALSO_EXPORTED, BANNER, docstring, function_source, module_source
from ge_builder.codegen.headers import Declaration
from ge_builder.codegen.signature import RESERVED, FunctionSpec, literal, unused
from ge_builder.error import InvalidValueError
from ge_builder.es._packages import MARK, is_generated
from ge_builder.ir import Port, Proto
from ge_builder.ir.graph import INPUT_TYPES, NET_OUTPUT
from ge_builder.ops.registry import fits, operators

_V1_CONTROL = {"Switch", "StreamSwitch", "Merge", "StreamMerge", "Enter", "Exit", "LoopCond", "NextIteration"}
NOT_GENERATED = frozenset({*INPUT_TYPES, "AnnData", "Variable", NET_OUTPUT, *_V1_CONTROL})
"""As in GE: the builder makes these nodes itself, or they need cycles."""
_PREAMBLE = """\
from ge_builder import ir as _ir
from ge_builder.ops.declare import dtypes as _dtypes
"""
_OWN_NAMES = {"_packages", "_typing", "_HOMES", "__all__", "__getattr__", "__dir__", "__name__", "__doc__", "__path__"}


def package_files(declarations: Mapping[str, Declaration]) -> dict[str, str]:
    """Source text by file name."""
    modules: dict[str, list[Declaration]] = {}
    for name in sorted(declarations.keys() - NOT_GENERATED):
        modules.setdefault(f"_ops_{name.lstrip('_')[:1].lower()}", []).append(declarations[name])
    taken = {*RESERVED, *_OWN_NAMES, *declarations}
    homes: dict[str, tuple[str, str]] = {}
    files = {"py.typed": ""}
    for module, members in modules.items():
        functions = []
        for declared in members:
            name, signature = declared.proto.name, _signature(declared.proto, taken)
            taken |= {signature.name, signature.returns}
            homes[signature.name if keyword.iskeyword(name) or name in _OWN_NAMES else name] = module, signature.name
            if len(signature.fields) > 1:
                homes[signature.returns] = module, signature.returns
            doc = f"{declared.doc}\n\nThe operator {name} of {declared.path.name}."
            functions.append(function_source(signature, doc, f'_PROTOTYPES["{name}"]'))
        listed = "".join(f'    "{member.proto.name}": {_proto_source(member.proto)},\n' for member in members)
        table = f"_PROTOTYPES = {{\n{listed}}}\n"
        files[f"{module}.py"] = MARK + module_source("Operator functions.", [table, *functions], _PREAMBLE)
    files["__init__.py"] = MARK + _index_source(homes)
    return files


def _signature(proto: Proto, taken: Collection[str]) -> FunctionSpec:
    built_in = operators().get(proto.name)
    derived = built_in.same_count if built_in is not None and fits(proto, built_in.proto) else ()
    is_free = not (proto.name in RESERVED or proto.name in _OWN_NAMES or keyword.iskeyword(proto.name))
    name = proto.name if is_free else unused(proto.name, taken)
    return FunctionSpec(proto, derived, name, unused(f"{proto.name}Output", taken))


def _port_source(port: Port) -> str:
    names = " ".join(dtype.name.removeprefix("DT_") for dtype in sorted(port.dtypes or ()))
    return f"""_ir.Port("{port.name}", {f'_dtypes("{names}")' if names else None}, _ir.Kind.{port.kind.name})"""


def _proto_source(proto: Proto) -> str:
    parts = (
        map(_port_source, proto.inputs),
        map(_port_source, proto.outputs),
        (f'_ir.Attr("{attr.name}", _ir.AttrType.{attr.type.name}, {literal(attr.default)})' for attr in proto.attrs),
        (f'_ir.Subgraph("{subgraph.name}", {subgraph.dynamic})' for subgraph in proto.subgraphs),
    )
    lists = "".join(f"        [{', '.join(part)}],\n" for part in parts)
    return f'_ir.Proto(\n{lists}        "{proto.name}",\n    )'


def _index_source(homes: Mapping[str, tuple[str, str]]) -> str:
    extras = {name: line for name, line in ALSO_EXPORTED.items() if name not in homes}
    lines = [
        BANNER + docstring("A function for each operator prototype that was read.", ""),
        "",
        "import typing as _typing",
        *extras.values(),
        "from ge_builder.es import _packages",
        "",
        "__all__ = [",
        *(f'    "{name}",' for name in (*extras, *homes)),
        "]",
        "_HOMES = {",
        *(f'    "{name}": ("{module}", "{defined}"),' for name, (module, defined) in homes.items()),
        "}",
        "",
        "if _typing.TYPE_CHECKING:",
        *(f"    from .{module} import {defined} as {name}" for name, (module, defined) in homes.items()),
        "else:",
        "    __getattr__, __dir__ = _packages.load_lazily(__name__)",
        "",
    ]
    return "\n".join(lines)


def write_package(folder: Path, files: Mapping[str, str]) -> None:
    """Replace what an earlier run wrote into `folder`, and touch nothing else there."""
    if folder.exists() and not folder.is_dir():
        raise InvalidValueError(f"{folder} is a file; name a folder to write the package into")
    for path in (folder / name for name in files if name.endswith(".py")):
        if path.exists() and path.stat().st_size and not is_generated(path):
            raise InvalidValueError(f"{path} was not written by ge-builder gen and is kept; name another folder")
    for name, text in files.items():
        path = folder / name
        if not path.exists() or (text and path.read_bytes() != text.encode()):
            write_atomically(path, text)
            _drop_bytecode(path)
    for path in list(folder.glob("_ops_*.py")):
        if path.name not in files and is_generated(path):
            path.unlink()
            _drop_bytecode(path)


def _drop_bytecode(path: Path) -> None:
    """Delete cached bytecode, which Python would reuse for a source rewritten within a second at the same size."""
    for cached in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
        cached.unlink(missing_ok=True)
