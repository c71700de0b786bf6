"""What must hold of every built-in operator."""

import ast
import importlib
import inspect
import json
from pathlib import Path

from ge_builder.es import all as ge
from ge_builder.graph import DataType, Tensor
from ge_builder.ops.registry import operators
from tests.support import operators as harness
from tests.support.environment import shared
from tests.support.prototypes import facts_of, recorded_facts

TESTED_AS_WHOLE_GRAPHS = {"graph", "control", "collective", "collective_remote", "fused_collective"}


def test_the_operators_and_their_prototypes_are_ges():
    reference = json.loads(shared("reference/op-signatures.json").read_text())
    assert set(operators()) - {op["name"] for op in reference["ops"]} == {"AippData", "AnyData", *recorded_facts()}

    def port(entry):
        names = reference["dtype_sets"][entry["dtypes"]] if isinstance(entry["dtypes"], str) else entry["dtypes"]
        return entry["name"], entry["kind"].upper(), {DataType[name] for name in names}

    def attr(entry):
        default = DataType[entry["default"]] if entry["type"] == "Type" and entry["default"] else entry["default"]
        return entry["name"], entry["type"], entry["required"], default

    for op in reference["ops"]:
        ours = operators()[op["name"]].proto
        if op["name"] == "NetOutput":  # it has no REG_OP
            continue
        for side in ("inputs", "outputs"):
            assert [(p.name, p.kind.name, p.dtypes) for p in getattr(ours, side)] == list(map(port, op[side])), (
                ours.name
            )
        assert [(a.name, a.type.value, a.required, a.default) for a in ours.attrs] == list(map(attr, op["attrs"]))
        assert [(g.name, g.dynamic) for g in ours.subgraphs] == [
            (g["name"], g["kind"] == "dynamic") for g in op["subgraphs"]
        ]


def test_the_newer_prototypes_are_those_of_the_headers():
    recorded = recorded_facts()
    assert {name: facts_of(operators()[name].proto) for name in recorded} == recorded


def test_signatures_only_loosen_ges():
    for line in shared("fixtures/ge/es-signatures.txt").read_text().splitlines():
        (stated,) = ast.parse(f"def {line.partition(' -> ')[0]}: ...").body
        ours, arguments = inspect.signature(getattr(ge, stated.name)).parameters, stated.args
        assert [(p.name, p.kind is p.KEYWORD_ONLY) for p in ours.values()] == [
            (argument.arg, argument in arguments.kwonlyargs) for argument in arguments.args + arguments.kwonlyargs
        ]
        defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
        for parameter, default in zip(ours.values(), defaults, strict=True):
            assert _fits(parameter, default and ast.unparse(default), stated.name), (stated.name, parameter)


def _fits(parameter, default, op_name):
    if default is None:
        derived = parameter.name.removesuffix("_num") in operators()[op_name].same_count
        return parameter.default is parameter.empty or derived
    if default == "Tensor()":
        return isinstance(parameter.default, Tensor)
    if default.startswith("DataType."):
        return parameter.default is DataType[default.removeprefix("DataType.")]
    if isinstance(parameter.default, float):  # GE's generator prints six decimals
        return round(parameter.default, 6) == float(default)
    return parameter.default == ast.literal_eval(default)


def test_each_computing_operator_has_rows_and_a_manual():
    for path in Path(__file__).parent.glob("test_*.py"):
        importlib.import_module(f"tests.ops.{path.stem}")
    computing = {name for name, op in operators().items() if op.family not in TESTED_AS_WHOLE_GRAPHS}
    assert computing - {row.op.__name__ for row in harness.ROWS} == set()
    assert [name for name, op in operators().items() if not op.__doc__] == []
