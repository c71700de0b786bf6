"""One session's variables, shared by name among its graphs."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from ge_builder._arrays import Slab, aligned_copy
from ge_builder.error import VariableError
from ge_builder.ir import UNKNOWN, Array, Graph, Node, TensorData, TensorType


@dataclass
class _Variable:
    array: Array | None = None
    """Read-only while it is still the initial value that graphs hold."""
    initial: TensorData | None = None
    declarations: dict[int, list[tuple[TensorType, str]]] = field(default_factory=dict)
    """By graph id: a type, and who declared it."""

    def claims(self) -> list[tuple[TensorType, str]]:
        return [claim for claims in self.declarations.values() for claim in claims]


class Variables:
    """The variables of one session on one rank, with the types that its graphs declare for them."""

    def __init__(self) -> None:
        self._all: dict[str, _Variable] = {}
        self._slab = Slab()
        self.version = 0
        """Changes whenever a variable's type may have."""
        self.replacements = 0
        """Counts the times that a variable got another array."""

    def declare(self, graph_id: int, graph: Graph) -> list[str]:
        """Take in a graph's variables, or raise and take none; return their names."""
        nodes = [node for node in graph.all_nodes() if node.is_variable]
        staged: dict[str, _Variable] = {}
        for node in nodes:
            known = self._all.get(node.name, _Variable())
            variable = staged.setdefault(node.name, _Variable(known.array, known.initial, dict(known.declarations)))
            _declare(variable, node, graph_id, f'graph "{graph.name}"' + (f" at {node.source}" if node.source else ""))
        self._all.update(staged)
        self.version += 1
        return list(staged)

    def forget(self, graph_id: int) -> None:
        """Drop a graph's declarations. The values stay."""
        for variable in self._all.values():
            variable.declarations.pop(graph_id, None)
        self.version += 1

    def type_of(self, name: str) -> TensorType:
        variable = self._all[name]
        if variable.array is not None:
            return TensorType.of(variable.array).bare()
        result = UNKNOWN if variable.initial is None else variable.initial.type.bare()
        for declared, _ in variable.claims():
            result = result.filled_from(declared)
        return result

    def has_value(self, name: str) -> bool:
        return self._all[name].array is not None or self._all[name].initial is not None

    def array(self, name: str, writable: bool) -> Array | None:
        """The variable's own buffer, or None before any write."""
        variable = self._all[name]
        if variable.array is None and variable.initial is not None and (array := variable.initial.read()) is not None:
            if variable.initial.array is None and array.nbytes <= Slab.LARGEST:  # loaded for this session alone
                variable.array = self._slab.copy(array)
            else:
                variable.array = array.view() if array.flags.c_contiguous else aligned_copy(array)
                variable.array.flags.writeable = not array.flags.c_contiguous
            self.replacements += 1
        if writable and variable.array is not None and not variable.array.flags.writeable:
            variable.array = aligned_copy(variable.array)
            self.replacements += 1
        return variable.array

    def read(self, name: str) -> Array:
        if name not in self._all or (array := self.array(name, False)) is None:
            raise no_value(name, self._all)
        return array.copy()

    def write(self, name: str, array: Array, writer: str) -> Array:
        """Copy `array` into the variable, and give its buffer."""
        x = TensorType.of(array).bare()
        variable = self._all.setdefault(name, _Variable())
        for declared, where in variable.claims():
            if not declared.admits(x):
                raise VariableError(f'variable "{name}" is {declared} in {where}, but {writer} writes {x}')
        if x != self.type_of(name):
            self.version += 1
        elif variable.array is not None and variable.array.flags.writeable and variable.array.dtype == array.dtype:
            variable.array[...] = array
            return variable.array
        variable.array = aligned_copy(array)
        self.replacements += 1
        return variable.array


def no_value(name: str, known: Collection[str]) -> VariableError:
    """The error for reading a variable that is not among a session's `known` ones, or was never written."""
    if name in known:
        return VariableError(f'variable "{name}" is read before any write; assign it, or call set_variable')
    close = difflib.get_close_matches(name, known, n=1)
    hint = f'did you mean "{close[0]}"?' if close else "add a graph that has it, or call set_variable"
    return VariableError(f'this session has no variable "{name}"; {hint}')


def _declare(variable: _Variable, node: Node, graph_id: int, where: str) -> None:
    initial = node.attrs.get("value")
    declared = node.outputs[0].declared
    if not isinstance(initial, TensorData | None):
        raise VariableError(f'variable "{node.name}" in {where}: its attribute value must be a Tensor, not {initial!r}')
    if initial is not None and not initial.blank:
        declared = declared.filled_from(initial.type).bare()
    held = [] if variable.array is None else [(TensorType.of(variable.array), "this session")]
    for other, other_where in (*variable.claims(), *held):
        if not declared.admits(other):
            raise VariableError(
                f'variable "{node.name}" is {declared} in {where}, but {other} in {other_where}; '
                "graphs of one session share variables by name, so declare it alike or rename one"
            )
    if initial is not None and initial.present:
        if variable.initial is None or not variable.declarations:
            variable.initial = initial
        elif _differ(initial, variable.initial):
            raise VariableError(
                f'variable "{node.name}" has another initial value in {where} than in {variable.claims()[0][1]}; '
                "give value= in one graph only, or rename one"
            )
    variable.declarations[graph_id] = [*variable.declarations.get(graph_id, ()), (declared, where)]


def _differ(a: TensorData, b: TensorData) -> bool:
    """Whether two initial values are known to differ. One that has not been loaded yet is not read."""
    if a.array is None or b.array is None or a.array is b.array:
        return False
    first, second = (np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in (a.array, b.array))
    return not np.array_equal(first, second)
