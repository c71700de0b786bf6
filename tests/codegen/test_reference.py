"""Our prototypes, functions and packages against what GE declares and generates."""

import inspect
import json
import re

import pytest

from ge_builder import es
from ge_builder.ir import DataType
from ge_builder.ops.compute.foreign import prototype_sources
from ge_builder.ops.declare import NAMED_SETS
from ge_builder.ops.registry import operators
from tests.support.environment import shared

CLAUSES = {"required": "", "optional": "OPTIONAL_", "dynamic": "DYNAMIC_"}


@pytest.fixture
def reference():
    return json.loads(shared("reference/op-signatures.json").read_text())


def header_of(op):
    def spelt(value):
        return json.dumps(value).replace("[", "{").replace("]", "}")

    lines = [f"REG_OP({op['name']})"]
    for side in ("input", "output"):
        for port in op[f"{side}s"]:
            types = port["dtypes"]
            types = f"TensorType::{types}()" if isinstance(types, str) else f"TensorType({{{', '.join(types)}}})"
            lines.append(f"{CLAUSES[port['kind']]}{side.upper()}({port['name']}, {types})")
    for attr in op["attrs"]:
        default = {"Tensor": "Tensor()", "Type": attr["default"]}.get(attr["type"], spelt(attr["default"]))
        stated = f"{attr['name']}, {attr['type']}"
        lines.append(f"REQUIRED_ATTR({stated})" if attr["required"] else f"ATTR({stated}, {default})")
    lines += [f"{CLAUSES[graph['kind']]}GRAPH({graph['name']})" for graph in op["subgraphs"]]
    return "\n    .".join([*lines, f"OP_END_FACTORY_REG({op['name']})\n"])


def test_generated_and_built_in_functions_have_ges_parameters_and_fields(reference, generate):
    generated = generate("".join(map(header_of, reference["ops"])))
    for line in shared("fixtures/ge/es-signatures.txt").read_text().splitlines():
        name, parameters, fields = re.fullmatch(r"(\w+)\((.*)\)(?: -> (.*))?", line).groups()
        expected = re.findall(r"(?:^|, )([A-Za-z_]\w*)", parameters)
        for package in (generated, es.all):
            assert list(inspect.signature(getattr(package, name)).parameters) == expected, name
            assert not fields or ", ".join(getattr(package, f"{name}Output")._fields) == fields


def test_built_in_prototypes_are_ges(reference, generate):
    generate("".join(map(header_of, reference["ops"])))
    for op in reference["ops"]:
        ours, theirs = operators()[op["name"]].proto, prototype_sources["generated"](op["name"])
        for part in ("inputs", "outputs", "attrs", "subgraphs") if theirs else ():
            assert list(getattr(ours, part)) == list(getattr(theirs, part)), op["name"]


def test_named_sets_are_ges(reference):
    assert {name: {DataType[x] for x in dtypes} for name, dtypes in reference["dtype_sets"].items()} == NAMED_SETS


@pytest.mark.parametrize("package", ["math", "nn"])
def test_the_family_packages_hold_their_repositorys_operators(reference, package):
    wanted = {op["name"] for op in reference["ops"] if f"/ops-{package}@" in op["source"]["repo"]}
    assert len(wanted) > 20
    assert wanted - set(es.get_plugin(package).__all__) == set()
