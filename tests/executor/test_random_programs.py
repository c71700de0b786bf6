"""Random stateful programs, run as graphs and as plain NumPy with real aliasing."""

import itertools
import random

import numpy as np
import pytest

from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.es.graph_builder import InputType
from ge_builder.graph import DataType

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")

PURE = {"Add": np.add, "Sub": np.subtract, "Maximum": np.maximum}
KINDS = [*PURE, "Identity", "Reverse", "Assign", "AssignAdd", "Scatter", "Variable", "If", "While"]


def random_block(draw, owners, depth, returned):
    """Statements over a growing list of values, and what they return. `owners` has each value's buffer, or None."""
    owners, statements = list(owners), []
    for _ in range(draw.randint(2, 4 + 3 * depth)):
        kind = draw.choice(KINDS if depth else KINDS[:-2])
        a, b = operands = draw.choices(range(len(owners)), k=2)
        detail, made = None, [owners[a] if kind in ("Assign", "AssignAdd", "Scatter") else None]
        if kind == "Variable":
            made = [detail := draw.choice("vw")]
        elif kind == "If":
            detail = [random_block(draw, [owners[a], owners[b]], depth - 1, 2) for _ in range(2)]
            made = [x if x == y else None for x, y in zip(detail[0][2], detail[1][2], strict=True)]
        elif kind == "While":
            made, state = [owners[a], owners[b]], draw.getstate()
            while True:  # a loop value is a buffer only if the body hands it on
                draw.setstate(state)
                detail = random_block(draw, made, depth - 1, 2)
                kept = [x if x == y else None for x, y in zip(made, detail[2], strict=True)]
                if kept == made:
                    break
                made = kept
        statements.append((kind, operands, detail, made))
        owners += made
    results = [k if draw.random() < 0.3 else draw.randrange(len(owners)) for k in range(returned)]
    return statements, results, [owners[k] for k in results]


def interpret(block, values, buffers, passes):
    values = list(values)
    for kind, operands, detail, owners in block[0]:
        a, b = made = [values[k] for k in operands]

        def held(arrays, owners=owners):
            return [buffers[owner] if owner else x.copy() for x, owner in zip(arrays, owners, strict=True)]

        if kind == "If":
            made = held(interpret(detail[0 if a[0] > b[1] else 1], made, buffers, passes))
        elif kind == "While":
            made = held(made)
            for _ in range(passes):
                made = held(interpret(detail, made, buffers, passes))
        elif kind in PURE:
            made = [PURE[kind](a, b)]
        else:
            made = held([a[::-1] if kind == "Reverse" else a])
            if kind in ("Assign", "AssignAdd"):
                made[0][...] = b if kind == "Assign" else a + b
            elif kind == "Scatter":
                made[0][[2, 0]] = b[:2].copy()
        values += made
    return [values[k] for k in block[1]]


def build(block, values, passes, variables, names):
    builder, values = passes.get_owner_builder(), list(values)

    def subgraph(inner, counts):
        *inputs, inner_passes, count = (sub := GraphBuilder(next(names))).create_inputs(4)
        results = build(inner, inputs, inner_passes, {}, names)
        return sub.build_and_reset([*results, inner_passes, count - 1] if counts else results)

    for kind, operands, detail, _ in block[0]:
        a, b = (values[k] for k in operands)
        if kind == "If":
            values += ge.If(ge.Greater(a[0], b[1]), [a, b, passes, passes], 2, *(subgraph(x, False) for x in detail))
        elif kind == "While":
            cond = GraphBuilder(next(names))
            test = cond.build_and_reset(cond.create_inputs(4)[3:])
            values += ge.While([a, b, passes, passes], 4, test, subgraph(detail, True))[:2]
        elif kind == "Variable":
            variables[detail] = variables.get(detail) or builder.create_variable(0, detail)
            values.append(variables[detail])
        elif kind == "Scatter":
            values.append(ge.ScatterNdUpdate(a, [[2], [0]], b[:2]))
        elif kind in ("Identity", "Reverse"):
            values.append(ge.Identity(a) if kind == "Identity" else a[::-1])
        else:
            values.append(getattr(ge, kind)(a, b))
    return [values[k] for k in block[1]]


@pytest.mark.parametrize("seed", range(25))
def test_a_random_program_does_what_numpy_does(session, seed):
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    program = random_block(draw, ["v", "ref", None], 2, 3)
    dtype = draw.choice([np.float32, np.int64])
    buffers = {name: rng.integers(-9, 9, 3).astype(dtype) for name in ("v", "w", "ref")}
    builder = GraphBuilder()
    declared = {"shape": draw.choice([None, [-1], [3]])}
    ref = builder.create_input(0, type_str=InputType.REF_DATA, **declared)
    x, passes = builder.create_input(1, **declared), builder.create_input(2, data_type=DataType.DT_INT64, shape=[])
    variables = {name: builder.create_variable(0, name, value=buffers[name]) for name in "vw"}
    names = (f"sub{k}" for k in itertools.count())
    session.add_graph(0, builder.build_and_reset(build(program, [variables["v"], ref, x], passes, variables, names)))

    fed_ref, runs = buffers["ref"].copy(), []
    for count in (2, 0, 1):
        fed = rng.integers(-9, 9, 3).astype(dtype)
        kept = fed.copy()
        expected = [y.tolist() for y in interpret(program, [buffers["v"], buffers["ref"], kept], buffers, count)]
        runs.append((session.run_graph(0, [fed_ref, fed, np.array(count)]), expected))
        state = {"v": session.get_variable("v"), "w": session.get_variable("w"), "ref": fed_ref, "x": fed}
        np.testing.assert_equal(state, buffers | {"x": kept})
    for outputs, expected in runs:
        assert [y.data for y in outputs] == expected
