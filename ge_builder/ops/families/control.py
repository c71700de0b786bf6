"""Operators that call subgraphs. The compiler turns them into branches and loops of sub-plans."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from ge_builder.error import DTypeError, OperatorError, ShapeError
from ge_builder.ir import UNKNOWN_RANK, Attr, Graph, Proto, Subgraph, TensorType, sizes
from ge_builder.ir.graph import input_index
from ge_builder.ops import declare as d
from ge_builder.ops.base import Op
from ge_builder.ops.declare import DynamicInput, DynamicOutput, Input
from ge_builder.ops.inference.rules import integer_scalar

Operands = Sequence[TensorType]
_INPUTS, _OUTPUTS = DynamicInput("input", d.ALL), [DynamicOutput("output", d.ALL)]


def either(a: TensorType, b: TensorType) -> TensorType:
    """What is known of a tensor that has type `a` or type `b`."""
    same_rank = a.ranked and b.ranked and a.rank == b.rank
    shape = (
        tuple(x if sizes.same(x, y) else -1 for x, y in zip(a.shape, b.shape, strict=True))
        if same_rank
        else UNKNOWN_RANK
    )
    return TensorType(a.dtype if a.dtype is b.dtype else d.UNDEFINED, shape)


def _outside(x: TensorType) -> TensorType:
    """`x` without the unknowns that only its subgraph can tell apart."""
    return TensorType(x.dtype, tuple(n if n == -2 or sizes.is_expressed(n) else -1 for n in x.shape), x.value)


def _same_sizes(a: TensorType, b: TensorType) -> bool:
    return list(map(sizes.number_of, a.shape)) == list(map(sizes.number_of, b.shape))


class ControlFlow(Op):
    any_rank = any_dtype = True

    def graphs(self, count: int | None) -> Sequence[Graph]:
        graphs = self.node.subgraphs
        if not graphs or count not in (None, len(graphs)):
            raise OperatorError(f"it needs {count or 'one or more'} subgraphs, and has {len(graphs)}")
        return graphs

    def call(self, graph: Graph, operands: Operands, outputs: int | None) -> list[TensorType]:
        indexes = [input_index(node) for node in graph.inputs]
        if len(set(indexes)) < len(indexes) or not all(0 <= index < len(operands) for index in indexes):
            raise OperatorError(
                f'subgraph "{graph.name}" has inputs of index {indexes}, but {len(operands)} tensors are passed to it'
            )
        if outputs is not None and len(graph.outputs) != outputs:
            raise OperatorError(f'subgraph "{graph.name}" declares {len(graph.outputs)} outputs, and needs {outputs}')
        results = self.infer_subgraph(graph, [x.bare() for x in operands])
        return [] if outputs == 0 else [_outside(x) for x in results]

    def any_branch(self, graphs: Sequence[Graph], operands: Operands) -> list[TensorType]:
        results = [self.call(graph, operands, len(self.node.outputs)) for graph in graphs]
        for index, types in enumerate(zip(*results, strict=True)):
            if len({x.dtype for x in types if x.typed}) > 1:
                found = " and ".join(f'{x} in "{graph.name}"' for x, graph in zip(types, graphs, strict=True))
                raise DTypeError(f"its branches must agree on the dtype of output {index}, which is {found}")
        return [functools.reduce(either, types) for types in zip(*results, strict=True)]

    def limits(self, *operands: TensorType | Operands) -> Iterator[str]:
        passed = operands[-1]
        assert not isinstance(passed, TensorType)
        for graph in self.node.subgraphs:
            for node in graph.inputs:
                declared, actual = node.outputs[0].declared, passed[input_index(node)]
                if not declared.admits(actual):
                    yield f'input {node.name} of "{graph.name}" is declared {declared} and is passed {actual}'


class If(ControlFlow):
    """output = then_branch(*input) if cond else else_branch(*input)

    A scalar `cond` is true when non-zero; any other is true when it is not empty, whatever it holds.
    """

    proto = Proto(
        [Input("cond", d.ALL), _INPUTS], _OUTPUTS, subgraphs=[Subgraph("then_branch"), Subgraph("else_branch")]
    )

    notes = ("Warns of a constant `cond` between -1 and 1, which GE's compiler truncates to false.",)

    def guesses(self, cond: TensorType, input: Operands) -> Iterator[str]:
        if cond.value is not None and not cond.rank and cond.dtype in (d.FLOAT, d.DOUBLE) and 0 < abs(cond.value) < 1:
            yield f"cond is the constant {cond.value}, which is true here and which GE's compiler truncates to 0"

    def infer(self, cond: TensorType, input: Operands) -> list[TensorType]:
        return self.any_branch(self.graphs(2), input)


class Case(ControlFlow):
    """output = branches[branch_index](*input); an index out of range, negative too, runs the last branch."""

    proto = Proto([Input("branch_index", {d.INT32}), _INPUTS], _OUTPUTS, subgraphs=[Subgraph("branches", dynamic=True)])

    def infer(self, branch_index: TensorType, input: Operands) -> list[TensorType]:
        integer_scalar("branch_index", branch_index)
        return self.any_branch(self.graphs(None), input)


class PartitionedCall(ControlFlow):
    """output = f(*args). The attributes steer TensorFlow's placement and don't change the result."""

    proto = Proto(
        [DynamicInput("args", d.ALL)],
        _OUTPUTS,
        [Attr("config", d.String, ""), Attr("config_proto", d.String, ""), Attr("executor_type", d.String, "")],
        [Subgraph("f")],
    )

    def infer(self, args: Operands) -> list[TensorType]:
        return self.any_branch(self.graphs(1), args)


class While(ControlFlow):
    """while cond(*values): values = body(*values), from values = input.

    The condition is true as for `If`. Shapes may change from pass to pass, dtypes not. `parallel_iterations` does
    not change the result.
    """

    proto = Proto([_INPUTS], _OUTPUTS, [Attr("parallel_iterations", d.Int, 10)], [Subgraph("cond"), Subgraph("body")])
    same_count = ("input", "output")

    def infer(self, input: Operands) -> list[TensorType]:
        cond, body = self.graphs(2)
        carried = [x.bare() for x in input]
        while True:  # each pass only forgets sizes, so it ends
            results = self.call(body, carried, len(carried))
            for index, (before, after) in enumerate(zip(carried, results, strict=True)):
                if before.typed and after.typed and before.dtype is not after.dtype:
                    raise DTypeError(f'its body "{body.name}" turns loop value {index} from {before} into {after}')
            general = [TensorType(x.dtype, either(x, y).shape) for x, y in zip(carried, results, strict=True)]
            if all(_same_sizes(x, y) for x, y in zip(general, carried, strict=True)):
                break
            carried = general
        if len(self.call(cond, carried, None)) != 1:
            raise ShapeError(f'its condition "{cond.name}" must have exactly one output')
        return carried
