"""The class that every operator derives from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ge_builder._source import warn
from ge_builder.error import PortabilityWarning
from ge_builder.ir import AttrType, DataType, Graph, Kind, Node, Proto, TensorType, Value

if TYPE_CHECKING:
    from ge_builder.ops.indexing.rule import IndexRule
    from ge_builder.ops.indexing.work import CacheUse, Work

_FAMILIES = "ge_builder.ops.families."
DECLARED: dict[str, type[Op]] = {}
"""Filled as the family modules are imported; read it through `registry`."""
EXPANDED_FROM = "_expanded_from"
"""An attribute of each node that `expand` makes: the type of the operator that the user called."""
DEPENDED_ON = "_depended_on"
"""An attribute of a compiled node with an `unspecified` hook: the output slots that the graph's results depend on."""
MAY_DIFFER = "runs on the CPU, but a board may give another result"


class Op:
    """One call of an operator. A subclass with a `proto` declares an operator, and its docstring is the manual.

    An instance has the call's attributes as its own (`self.epsilon`). The hooks `infer`, `limits`, `kernel`, `lower`
    and `communicate` take one argument per input port, in IR order: None for an absent optional input and a tuple for
    a dynamic one. They return one result, or a tuple or list with one per output slot.

    infer: `TensorType`s to `TensorType`s. Sizes may be -1; see `ir.sizes`. It raises an `OperatorError`
        for whatever can't be computed, and checks an operand's `.value` where that is known. It runs at the call, and
        again on the real arrays before `kernel`, so the kernel needs no checks of its own.
    limits: `TensorType`s to one phrase for each limit of the boards that this call breaks.
    guesses: `TensorType`s to one phrase for each point that GE's source leaves open and this call's result depends on.
        A kernel that sees such a point only in the elements calls `warn_of_guess`.
    unspecified: `TensorType`s to a phrase, by output slot, for elements that a board leaves unwritten. It is asked
        again with the real arrays. It warns only if a graph's results depend on that output.
    kernel: NumPy arrays to NumPy arrays: the definition, for every dtype and attribute. Narrow floats arrive as
        float32, and each result is rounded to its inferred dtype. `self.results` has the inferred types.
    lower: an `Emitter` and `Operand`s to `Operand`s: the same computation in ONNX, for speed and for export. Every rank
        is known. It raises `NoOnnxForm` where ONNX Runtime would not be exact, and the kernel runs instead.
    communicate: in place of `kernel`, a generator that yields `Request`s and is sent their results.
    expand: in place of `kernel`, an `Expansion` and `Value`s to `Value`s: the same computation in other operators.
    index_rule: `TensorType`s to an `IndexRule`, or to None if this call can't be split. Every rank is known, and
        `self.results` has the inferred types.
    decompose: like `expand`, but beside a `kernel`: a fused operator in simpler ones, equal over the reals, or None if
        this call has no such form. The prover and the partitioner use it where the index rule keeps a factor whole.
    work: a `Load` and `TensorType`s of fixed sizes to a `Work`, where neither of the two above gives the call's cost.
    cache_use: `TensorType`s of known ranks to a `CacheUse`, for an operator that reads or writes a KV cache.
    """

    proto: ClassVar[Proto]
    family: ClassVar[str] = ""

    choices: ClassVar[Mapping[str, Collection[Any]]] = {}
    """The valid values of attributes; any other is an error at the call."""
    refuses: ClassVar[Mapping[str, str]] = {}
    """Inputs and attributes that build and dump but can't run on the CPU when given, each with the reason."""
    notes: ClassVar[Sequence[str]] = ()
    """The manual's lines on what `limits` warns of and on values that `infer` refuses with `UnsupportedError`."""
    also_on_boards: ClassVar[frozenset[DataType]] = frozenset()
    """Dtypes that the boards take although the prototype omits them."""
    same_count: ClassVar[Sequence[str]] = ()
    """Dynamic ports and attributes that state one number; those that the caller leaves out are derived."""
    promotes: ClassVar[Sequence[str]] = ()
    """Inputs that are converted to their common dtype before any hook but `limits` sees them."""
    one_dtype: ClassVar[bool] = False
    """Whether the boards' kernels take only one dtype for `promotes`, so that promoting is a guess."""
    most_axes: ClassVar[int | None] = None
    """The highest rank that the boards take for an operand."""
    moves: ClassVar[Sequence[str]] = ()
    """Inputs whose elements are only moved or stored: they arrive in their own dtype, not widened."""
    reads_part_of: ClassVar[Sequence[str]] = ()
    """Inputs of which the results may depend on only some elements, as in a gather or a slice."""
    passes_on: ClassVar[bool] = False
    """Whether each result is the operand of the same slot, so that a board needs no copy."""
    has_unused_outputs: ClassVar[bool] = False
    """Whether outputs that were not asked for are empty vectors, which `lower` gives as constants."""
    any_rank: ClassVar[bool] = False
    """Whether `infer` copes with operands of unknown rank. If not, the outputs' shapes are unknown then."""
    any_dtype: ClassVar[bool] = False
    """Whether `infer` copes with operands of unknown dtype. If not, it runs on a plausible one, for the shapes."""
    knows_values: ClassVar[bool] = False
    """Whether `infer` sets `.value` or `.partial` on its results itself."""
    gives_shape: ClassVar[bool] = False
    """Whether the result is the shape of the operand, whose elements are not read."""
    has_function: ClassVar[bool] = True
    """False for nodes that only the builder or the compiler makes."""

    aliases: ClassVar[Mapping[int, int]] = {}
    """Output port to the input port of the same name, which the kernel writes in place. Derived from `proto`."""

    infer: ClassVar[Callable[..., Any]]
    limits: ClassVar[Callable[..., Iterable[str]] | None] = None
    guesses: ClassVar[Callable[..., Iterable[str]] | None] = None
    unspecified: ClassVar[Callable[..., Mapping[int, str]] | None] = None
    kernel: ClassVar[Callable[..., Any] | None] = None
    lower: ClassVar[Callable[..., Any] | None] = None
    communicate: ClassVar[Callable[..., Any] | None] = None
    expand: ClassVar[Callable[..., Any] | None] = None
    index_rule: ClassVar[Callable[..., IndexRule | None] | None] = None
    decompose: ClassVar[Callable[..., Any] | None] = None
    work: ClassVar[Callable[..., Work] | None] = None
    cache_use: ClassVar[Callable[..., CacheUse | None] | None] = None
    on_sizes: ClassVar[Callable[..., Any] | None] = None
    """For an element-wise operator, its result for integers of which some are polynomials, as in a shape tensor."""
    size_elements: ClassVar[Callable[..., Sequence[int | None] | None] | None] = None
    """For any other operator, `TensorType`s to its result's flat `elements`, where a shape tensor is partly known."""

    results: Sequence[TensorType] = ()
    """The inferred type of each output slot, during `kernel`, `lower` and `communicate`."""

    infer_subgraph: Callable[[Graph, Sequence[TensorType]], list[TensorType]]
    """For `infer` of an operator with subgraphs: the types of a subgraph's results, given those of its inputs."""

    def __init_subclass__(cls) -> None:
        if "proto" not in cls.__dict__:
            return
        if cls.proto.name != cls.__name__:
            cls.proto = dataclasses.replace(cls.proto, name=cls.__name__)
        names = [port.name for port in cls.proto.inputs]
        if "aliases" not in cls.__dict__:
            cls.aliases = {k: names.index(port.name) for k, port in enumerate(cls.proto.outputs) if port.name in names}
        for attr in cls.proto.attrs:
            if not attr.required:
                setattr(cls, attr.name, attr.default)
        if cls.__module__.startswith(_FAMILIES):
            cls.family = cls.__dict__.get("family") or cls.__module__.removeprefix(_FAMILIES).partition(".")[0]
            DECLARED[cls.__name__] = cls

    def __init__(self, node: Node) -> None:
        self.node = node
        own = self.proto.attr
        if node.proto is not self.proto:  # another release's prototype of this operator may have other defaults
            self.__dict__.update(
                (attr.name, attr.default)
                for attr in node.proto.attrs
                if attr.name in own and not attr.required and attr.type is not AttrType.Tensor
            )
        for name, value in node.attrs.items():
            if name in own:
                self.__dict__[name] = value

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def operands(self, slots: Sequence[Any]) -> Sequence[Any]:
        """One item per input slot of the node, as the hooks' arguments."""
        grouped = self.node.by_input_port(slots)
        if self.node.proto is self.proto:
            return grouped
        by_name = {port.name: item for port, item in zip(self.node.proto.inputs, grouped, strict=True)}
        return [by_name.get(port.name, () if port.kind is Kind.DYNAMIC else None) for port in self.proto.inputs]

    @staticmethod
    def implied_count(types: Sequence[TensorType], attrs: Mapping[str, Any]) -> int | None:
        """The number of `same_count` where the caller states it nowhere, if the operands' types show it."""
        return None

    def warn_of_guess(self, phrase: str) -> None:
        """Warn, at the call's own line, that the result being computed depends on what GE's source leaves open."""
        warn(f"{self.node.label} {MAY_DIFFER}: {phrase}", PortabilityWarning, self.node.source)

    def warn_of_unspecified(self, types: Sequence[TensorType | None]) -> None:
        """Warn once if an output that the graph's results depend on has elements that a board leaves unwritten."""
        if self.unspecified is not None and (slots := self.node.attrs.get(DEPENDED_ON)):
            found = self.unspecified(*self.operands(types))
            if phrases := list(dict.fromkeys(found[slot] for slot in slots if found.get(slot))):
                del self.node.attrs[DEPENDED_ON]
                self.warn_of_guess(f"a result depends on {' and on '.join(phrases)}, which a board leaves unspecified")

    def touches_empty(self, shape_of: Callable[[Value], Sequence[int]] = lambda value: value.type.shape) -> bool:
        """Whether an operand or a result has no elements, apart from outputs that were not asked for."""
        outputs = self.node.outputs[:1] if self.has_unused_outputs else self.node.outputs
        return any(value is not None and 0 in shape_of(value) for value in (*self.node.inputs, *outputs))

    def check_attrs(self) -> None:
        """Raise an `OperatorError` for attributes that no operand could make valid."""

    def result_dtypes(self, *operands: Any) -> Sequence[DataType]:
        """One dtype per output port (DT_UNDEFINED if unknown), for when `infer` can't run or ran on a guessed dtype.

        By default: the only dtype that the port allows, or else that of the first input that allows the same ones.
        """
        found = []
        for port in self.proto.outputs:
            twins = (x for own, x in zip(self.proto.inputs, operands, strict=True) if own.dtypes == port.dtypes)
            twin = next(twins, None)
            if port.dtypes is not None and len(port.dtypes) == 1:
                found.append(next(iter(port.dtypes)))
            else:
                found.append(twin.dtype if isinstance(twin, TensorType) else DataType.DT_UNDEFINED)
        return found

    @property
    def has_effect(self) -> bool:
        """Whether the call must run even if nothing uses its outputs. A write to a buffer always does."""
        return self.communicate is not None


def define(name: str, base: type[Op], doc: str, proto: Proto, **members: Any) -> type[Op]:
    """Declare an operator from a row of a table, in the family of `base`. Functions stay plain functions."""
    members = {key: staticmethod(value) if callable(value) else value for key, value in members.items()}
    return type(name, (base,), {"__doc__": doc, "__module__": base.__module__, "proto": proto, **members})
