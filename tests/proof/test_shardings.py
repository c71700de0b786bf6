"""Right shardings are proved, and each planted mistake is refuted at its line."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import ge_builder
from tests.support.shardings import SHARDINGS, graphs

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
RIGHT = [(name, size) for name, (_, _, sizes, _) in SHARDINGS.items() for size in sizes]
WRONG = [(name, size, m) for name, size in RIGHT for m in SHARDINGS[name][1]]


@pytest.mark.parametrize(("name", "size"), RIGHT)
def test_a_right_sharding_is_proved(name, size):
    graph, ranks, options = graphs(name, size, dtype=np.float16 if size == 3 else np.float32)
    proof = ge_builder.prove(graph, ranks, **options)
    assert proof.verdict == "proved", str(proof)


@pytest.mark.parametrize(("name", "size", "mistake"), WRONG)
def test_a_mistake_is_refuted_at_its_line(name, size, mistake):
    graph, ranks, options = graphs(name, size, mistake)
    proof = ge_builder.prove(graph, ranks, **options)
    assert (proof.verdict, proof.kind) == ("refuted", SHARDINGS[name][1][mistake]), str(proof)
    source = Path(inspect.getfile(SHARDINGS[name][0]))
    lines = source.read_text(encoding="utf-8").splitlines()
    assert mistake in lines[proof.node.line - 1].partition("# blame:")[2].split(), str(proof)
    assert re.search(rf"{source.name}:(\d+)", str(proof))[1] == str(proof.node.line)
