"""Generate the ES functions of the built-in operators: `python -m ge_builder.codegen.builtin [FOLDER]`."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ge_builder._files import write_atomically
from ge_builder.codegen.functions import BANNER, exported_names, function_source, module_source, package_source
from ge_builder.codegen.manual import docstring_of, operator_table, signature_of
from ge_builder.ops.base import Op
from ge_builder.ops.registry import operators

ES_FOLDER = Path(__file__).parent.parent / "es"
TABLE = ES_FOLDER.parent.parent / "docs" / "operators.md"
_MATH = {"graph", "elementwise", "compare_logical", "reduction", "shape", "creation"}
_NN = {"control", "index", "kv_cache", "matmul", "activation", "norm", "quant", "conv_pool"}
_IN_BOTH = {"Adds", "Empty", "Erfinv", "LpNormV2", "ReverseV2", "Rsqrt", "Tanh", "TopK"}
"""Operators whose family does not put them in every package in which CANN has them."""


def generated_files() -> dict[str, str]:
    """Source text by path, relative to the `es` package."""
    families: dict[str, list[type[Op]]] = {}
    for op in operators().values():
        if op.has_function:
            families.setdefault(op.family, []).append(op)
    files = {"_generated/__init__.py": BANNER}
    for family, ops in families.items():
        functions = [
            function_source(signature_of(op), docstring_of(op), f'_prototype("{op.proto.name}")') for op in ops
        ]
        files[f"_generated/{family}.py"] = module_source(f"The operators of the family `{family}`.", functions)
    for package, wanted in (("all", set(families)), ("math", _MATH), ("nn", _NN)):
        modules: dict[str, list[str]] = {}
        for op in (op for ops in families.values() for op in ops if op.family in wanted or op.proto.name in _IN_BOTH):
            modules.setdefault(f"ge_builder.es._generated.{op.family}", []).extend(exported_names(signature_of(op)))
        files[f"{package}.py"] = package_source(f"The functions of GE's operator package `{package}`.", modules)
    return files


def holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_text(encoding="utf-8", errors="replace") == text


def stale_files(folder: Path, files: Mapping[str, str]) -> list[Path]:
    """The modules in `folder` that are missing, differ from `files`, or belong to no family any more."""
    left_over = [path for path in folder.glob("_generated/*.py") if f"_generated/{path.name}" not in files]
    return [*(folder / name for name, text in files.items() if not holds(folder / name, text)), *left_over]


def main(arguments: Sequence[str]) -> None:
    folder = Path(arguments[0]) if arguments else ES_FOLDER
    files = generated_files()
    for path in stale_files(folder, files):
        name = path.relative_to(folder).as_posix()
        if name in files:
            write_atomically(path, files[name])
        else:
            path.unlink()
    in_checkout = TABLE.with_name("more-operators.md").exists()
    if not arguments and in_checkout and not holds(TABLE, table := operator_table()):
        write_atomically(TABLE, table)
    count = sum(op.has_function for op in operators().values())
    print(f"Generated the functions of {count} built-in operators in {folder}")
    if stale := stale_files(ES_FOLDER, files):
        print(
            f"Warning: the package's own modules are stale: {', '.join(path.name for path in stale)}. "
            "Update them with: python -m ge_builder.codegen.builtin",
            file=sys.stderr,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
