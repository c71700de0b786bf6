"""The two promises to users: every call that a release accepted still fits, and the files that it wrote open whole."""

import inspect
import json
import pkgutil
from inspect import Parameter

import click
import numpy as np
import pytest

import ge_builder
from ge_builder import cli
from ge_builder.cluster import RankTable
from tests.support.environment import shared

pytestmark = pytest.mark.parametrize("release", ["fb8be08"])

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def released(release, name):
    return shared(f"fixtures/released/{release}/{name}")


def breaks_in(signature, arguments):
    """The ways in which a call that fitted these `[name, kind, optional]` no longer fits, or binds otherwise."""
    now = signature.parameters
    kinds = {parameter.kind for parameter in now.values()}
    positional = [name for name, parameter in now.items() if parameter.kind in POSITIONAL]
    for position, (name, kind_name, optional) in enumerate(arguments):
        kind = getattr(Parameter, kind_name)
        if kind in VARIADIC:
            if kind not in kinds:
                yield f"no longer takes *{name}"
        elif name not in now:
            yield f"lost {name}"
        elif kind in POSITIONAL and positional[position : position + 1] != [name]:
            yield f"no longer takes {name} at position {position}"
        elif kind is not Parameter.POSITIONAL_ONLY and now[name].kind is Parameter.POSITIONAL_ONLY:
            yield f"no longer takes {name} by name"
        elif optional and now[name].default is Parameter.empty:
            yield f"now requires {name}"
    known = {name for name, _, _ in arguments}
    for name, parameter in now.items():
        if name not in known and parameter.kind not in VARIADIC and parameter.default is Parameter.empty:
            yield f"requires the new {name}"


def breaks_of_name(name, arguments):
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return ["is gone"]
    if not (arguments or inspect.isfunction(found)):
        return []
    return list(breaks_in(inspect.signature(found), arguments))


def breaks_of_command(name, flags):
    command = cli._group
    for word in name.split()[1:]:
        if (command := command.get_command(click.Context(command), word)) is None:
            return ["is gone"]
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    now = {flag: option for option in options for flag in (*option.opts, *option.secondary_opts)}
    was_required = {flag for flag, _, optional in flags if not optional}
    return [
        *(f"lost {flag}" for flag, _, _ in flags if flag not in now),
        *(f"now requires {o.opts[0]}" for o in options if o.required and was_required.isdisjoint(o.opts)),
    ]


def test_every_name_argument_and_flag_is_still_accepted(release):
    surface = json.loads(released(release, "surface.json").read_text())
    broken = [
        f"{name} {what}"
        for name, arguments in surface.items()
        for what in (breaks_of_command if name.startswith("ge-builder") else breaks_of_name)(name, arguments)
    ]
    assert len(surface) > 1000
    assert broken == []


def test_each_kind_of_break_is_noticed(release):
    was = [["a", "POSITIONAL_OR_KEYWORD", False], ["b", "POSITIONAL_OR_KEYWORD", True], ["c", "KEYWORD_ONLY", True]]
    for function, expected in [
        (lambda a, b=0, c=0, *, d=0: 0, []),
        (lambda a, b=0: 0, ["lost c"]),
        (lambda a, d=0, b=0, *, c=0: 0, ["no longer takes b at position 1"]),
        (lambda a, /, b=0, *, c=0: 0, ["no longer takes a by name"]),
        (lambda a, b, *, c=0: 0, ["now requires b"]),
        (lambda a, b=0, *, c=0, d: 0, ["requires the new d"]),
    ]:
        assert list(breaks_in(inspect.signature(function), was)) == expected
    assert breaks_of_name("ge_builder.session.Session.absent", []) == ["is gone"]
    assert breaks_of_command("ge-builder absent", []) == ["is gone"]
    assert breaks_of_command("ge-builder gen", [["--absent", "", True]]) == ["lost --absent", "now requires -o"]


@pytest.mark.parametrize("suffix", ["air", "txt", "pbtxt"])
def test_graph_files_load_and_give_the_same_numbers(release, suffix):
    block = np.load(released(release, "block.npz"))
    graphs = [ge_builder.load(released(release, f"block_rank{rank}.{suffix}")) for rank in range(2)]
    for (logits,) in ge_builder.simulate(graphs, [[block["ids"]]] * 2):
        np.testing.assert_allclose(logits.numpy(), block["logits"], atol=4e-3, strict=True)


@pytest.mark.parametrize(("dialect", "ranks"), [("v1.0", 8), ("v1.2", 16), ("legacy-lab", 8), ("legacy-cloud", 8)])
def test_rank_tables_load_and_lose_nothing(release, dialect, ranks):
    path = released(release, f"table_{dialect}.json")
    table = RankTable.load(path)
    assert len(table) == ranks
    assert json.loads(table.to_json(dialect)) == json.loads(path.read_text())
