"""The facts of the prototypes that `op-signatures.json` lacks, as worked out from CANN's headers.

Each file in `tests/ops/prototypes` has a line per operator: `Name: inputs -> outputs; attributes`. A port is marked `?`
if optional and `*` if dynamic, and lists its dtypes only where they differ from those of the port before it.
"""

from ge_builder.ir import Kind
from tests.support.environment import ROOT

_MARKS = {Kind.REQUIRED: "", Kind.OPTIONAL: "?", Kind.DYNAMIC: "*"}


def facts_of(proto):
    ports, before = [], None
    for port in (*proto.inputs, *proto.outputs):
        names = ",".join(sorted(dtype.name.removeprefix("DT_").lower() for dtype in port.dtypes or ()))
        ports.append(port.name + _MARKS[port.kind] + (f"({names})" if names != before else ""))
        before = names
    ports.insert(len(proto.inputs), "->")
    attrs = [
        f"{attr.name}:{attr.type.value}"
        + ("" if attr.required else f"={getattr(attr.default, 'name', attr.default)!r}")
        for attr in proto.attrs
    ]
    return f"{proto.name}: {' '.join(ports)}; {' '.join(attrs)}".rstrip("; ")


def recorded_facts():
    """Each operator's line, by name."""
    texts = (path.read_text() for path in sorted(ROOT.glob("tests/ops/prototypes/*.txt")))
    return {line.partition(":")[0]: line for text in texts for line in text.splitlines()}
