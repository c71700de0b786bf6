"""Generate the ES functions of the built-in operators: `python -m ge_builder.codegen.builtin [FOLDER]`."""

from __future__ import annotations

import inspect
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from ge_builder._files import write_atomically
from ge_builder.codegen.functions import BANNER, exported_names, function_source, module_source, package_source
from ge_builder.codegen.signature import Signature
from ge_builder.ops.base import Op
from ge_builder.ops.registry import operators

ES_FOLDER = Path(__file__).parent.parent / "es"
_MATH = {"graph", "elementwise", "compare_logical", "reduction", "shape", "creation"}
_NN = {"control", "index", "kv_cache", "matmul", "activation", "norm", "quant", "conv_pool"}
_IN_BOTH = {"Tanh"}


def signature_of(op: type[Op]) -> Signature:
    return Signature(op.proto, op.same_count)


def manual_of(op: type[Op]) -> str:
    """The operator's docstring, followed by its limits and refusals."""
    notes = [*op.notes, *(f"`{name}` is refused on the CPU: {reason}." for name, reason in op.refuses.items())]
    listed = "\n".join(textwrap.fill(note, 112, initial_indent="- ", subsequent_indent="  ") for note in notes)
    return f"{inspect.cleandoc(op.__doc__ or '')}\n\n{listed}".strip()


def generated_files() -> dict[str, str]:
    """Source text by path, relative to the `es` package."""
    families: dict[str, list[type[Op]]] = {}
    for op in operators().values():
        if op.has_function:
            families.setdefault(op.family, []).append(op)
    files = {"_generated/__init__.py": BANNER}
    for family, ops in families.items():
        functions = [function_source(signature_of(op), manual_of(op), f'_prototype("{op.proto.name}")') for op in ops]
        files[f"_generated/{family}.py"] = module_source(f"The operators of the family `{family}`.", functions)
    for package, wanted in (("all", set(families)), ("math", _MATH), ("nn", _NN)):
        modules = {
            f"ge_builder.es._generated.{family}": names
            for family, ops in families.items()
            if (
                names := [
                    n
                    for op in ops
                    if family in wanted or op.proto.name in _IN_BOTH
                    for n in exported_names(signature_of(op))
                ]
            )
        }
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
