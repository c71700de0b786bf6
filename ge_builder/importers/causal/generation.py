"""One trace of a causal model's step, converted twice: for any number of tokens, and for one."""

from __future__ import annotations

import bisect
import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.utils import _pytree as pytree

from ge_builder.error import InvalidValueError
from ge_builder.graph._weight import Weight
from ge_builder.graph.graph import Graph
from ge_builder.importers.causal.cache import RecurrenceError, empty_cache, has_states, states_in, traced_cache
from ge_builder.importers.causal.loading import Loaded
from ge_builder.importers.pytorch.aliasing import Tensor
from ge_builder.importers.pytorch.exporting import export, set_within
from ge_builder.importers.pytorch.program import ProgramImport
from ge_builder.importers.pytorch.progress import Progress
from ge_builder.importers.pytorch.table import Conversion, converts, dtype_of, refuse_unless
from ge_builder.ir import DataType, Origin, TensorData, TensorType, Value, WeightSource
from ge_builder.ops.editing.builder import INT64, shape_of

_USUAL_CAPACITY = 2048
_EXAMPLE_TOKENS, _EXAMPLE_PAST = 3, 2


class _Step(torch.nn.Module):
    """The model on new tokens. Only the length of `past` counts, which makes the cache's length a symbolic size."""

    def __init__(self, model: Any, last_logits: bool, recurrent: bool) -> None:
        super().__init__()
        self.wrapped, self._last_logits, self._recurrent = model, last_logits, recurrent
        self._takes = inspect.signature(model.forward).parameters

    def logits(self, input_ids: torch.Tensor, cache: Any, past: Any = 0) -> Any:
        options: dict[str, Any] = {"logits_to_keep": 1} if self._last_logits and "logits_to_keep" in self._takes else {}
        if self._recurrent and "position_ids" in self._takes:  # some hybrids would count from 0 at every step
            options["position_ids"] = torch.arange(past, past + 1, device=input_ids.device)[None]
        logits = self.wrapped(input_ids=input_ids, cache=cache, use_cache=True, **options).logits
        if "logits_to_keep" not in options and logits.shape[1] != input_ids.shape[1]:
            raise NotImplementedError("given a cache, the model does not take only the new tokens")
        return logits[:, -1:] if self._last_logits else logits

    def forward(self, input_ids: torch.Tensor, past: torch.Tensor, states: dict[str, torch.Tensor]) -> Any:
        cache = traced_cache(self.wrapped, past.shape[0], states, self._recurrent)
        logits = self.logits(input_ids, cache, past.shape[0])
        if not states and all(getattr(layer, "keys", None) is None for layer in cache.layers):
            raise NotImplementedError("the model does not write to the cache that it is given")
        return logits


class _FirstStep(_Step):
    """The model on an empty cache, which shows the states that it keeps."""

    def forward(self, input_ids: torch.Tensor) -> Any:  # type: ignore[override]
        self.logits(input_ids, cache := empty_cache(self.wrapped, self._recurrent))
        return states_in(cache, self._recurrent)


def _zero_states(model: Any, ids: torch.Tensor, recurrent: bool, progress: Progress) -> dict[str, torch.Tensor]:
    if not has_states(empty_cache(model, recurrent)):
        return {}
    program = export(_FirstStep(model, True, recurrent), (ids,), {}, None, progress)
    examples = [node.meta["val"] for node in program.graph.output_node().args[0]]
    zeros = [torch.zeros(x.shape, dtype=x.dtype, device=x.device) for x in examples]
    return pytree.tree_unflatten(zeros, program.call_spec.out_spec)  # type: ignore[no-any-return]


def _traced(model: Any, batch: int, last_logits: bool, recurrent: bool, progress: Progress) -> tuple[Any, list[str]]:
    """The program of a step, and the names of its states. A `recurrent` model's step has one token."""
    ids = torch.zeros(batch, 1 if recurrent else _EXAMPLE_TOKENS, dtype=torch.int64, device=model.device)
    states, varying = _zero_states(model, ids, recurrent, progress), torch.export.Dim.DYNAMIC
    examples = ids, ids.new_zeros(_EXAMPLE_PAST), states
    sizes = None if recurrent else {1: varying}, {0: varying}, dict.fromkeys(states)
    return export(_Step(model, last_logits, recurrent), examples, {}, sizes, progress), list(states)


class _Conversion(Conversion):
    """What a write to the cache needs to know."""

    capacity: int
    has_weights: bool
    start: Value

    def zeros(self, name: str, shape: Sequence[int], dtype: DataType) -> Value:
        """A variable that starts as zeros."""
        source = WeightSource.of_zeros(shape, dtype, readable=self.has_weights)
        return self.variable(name, TensorData.from_origin(Origin.of(source)))


@converts("ge_builder::cached")
def _cached(b: _Conversion, new: Value, past: Any, name: str) -> Any:
    batch, *others, tokens, depth = shape_of(new)
    shape: Any = (batch, *others, b.capacity, depth)
    refuse_unless(all(isinstance(size, int) for size in shape), f"a cache can't hold keys of the shape {new.type}")
    cache = b.zeros(name, shape, new.type.dtype)
    written = b.call("Scatter", cache, b.broadcast(b.start, [batch]), new, reduce="update", axis=-2)
    return b.narrow(written, -2, 0, past + tokens)


class _StepImport(ProgramImport):
    prefix = "wrapped."
    tokens = -1

    def __init__(self, program: Any, progress: Progress, loaded: Loaded, capacity: int, states: list[str]) -> None:
        super().__init__(program, progress.advance)
        self._states = dict(zip(program.graph_signature.user_inputs[2:], states, strict=True))
        self._written.update(self._states)
        self._loaded, self._capacity = loaded, capacity

    def fit_capacity(self, name: str, is_given: bool) -> None:
        """Lower the default capacity to the lengths that the trace holds for, such as a table's; refuse a given one.

        That two sizes differ is left out: torch notes that to choose between a view and a copy.
        """
        names = self.program.graph_signature.user_inputs[:2]
        tokens, past = (sympy.sympify(self.examples[key].shape[-1]) for key in names)
        guards = [guard.expr for guard in self.fake_mode.shape_env.guards if not isinstance(guard.expr, sympy.Ne)]

        def fails(length: int) -> bool:
            ends = [{tokens: length - 2, past: 2}, {tokens: 2, past: length - 2}]
            ends = [{past: length - 1}] if tokens == 1 else ends
            return any(guard.subs(end) == sympy.false for guard in guards for end in ends)

        traced = _EXAMPLE_TOKENS + _EXAMPLE_PAST
        if self._capacity > traced and fails(self._capacity):
            most = bisect.bisect_left(range(self._capacity), True, traced + 1, key=fails) - 1
            if is_given:
                raise InvalidValueError(f"{name} can be traced for a capacity of {most} at most, not {self._capacity}")
            self._capacity = most

    def conversion(self, name: str) -> Conversion:
        b = _Conversion(name)
        b.capacity, b.has_weights = self._capacity, self._loaded.has_weights
        return b

    def inputs(self, b: Any, names: list[str]) -> dict[str, Any]:
        ids, past = (self.examples[name] for name in names[:2])
        size_names = ["", "tokens"] if self.tokens < 0 else []
        value = self.input(b, 0, "input_ids", TensorType(INT64, (int(ids.shape[0]), self.tokens)), size_names)
        b.start = self.input(b, 1, "start", TensorType(INT64, (1,)))
        tokens, start = shape_of(value)[1], b.reshape(b.start, [])
        # The cache's length depends on the data. As the size of one tensor, it has one name in all layers.
        (length,) = shape_of(b.call("Range", b.scalar(0), b.call("Add", start, b.scalar(tokens)), b.scalar(1)))
        b.define(length - tokens, start)
        b.symbols.bind(ids.shape[1], tokens)
        b.symbols.bind(past.shape[0], length - tokens)
        given = {names[0]: Tensor(value, ids), names[1]: None}
        for key, name in self._states.items():
            example = self.examples[key]
            given[key] = Tensor(b.zeros(name, example.shape, dtype_of(example.dtype)), example)
        return given

    def weight(self, name: str, tensor: torch.Tensor, *, share: bool = True) -> Weight:
        return self._loaded.weights.get(name) or super().weight(name, tensor, share=share)

    def hold(self, b: Conversion, name: str, weight: Weight, is_stored: bool) -> Value:
        return b.variable(name, weight._data()) if is_stored else super().hold(b, name, weight, is_stored)


def generation_graphs(
    loaded: Loaded, capacity: int | None, batch: int, last_logits: bool, allow_recurrent: bool
) -> list[Graph]:
    model, name = loaded.model, type(loaded.model).__name__
    limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or _USUAL_CAPACITY
    is_given, capacity = capacity is not None, capacity or min(limit if limit > 0 else _USUAL_CAPACITY, _USUAL_CAPACITY)
    tokens = -1
    with Progress(name) as progress:
        with _evaluating(model, capacity):
            try:
                program, states = _traced(model, batch, last_logits, False, progress)
            except RecurrenceError:
                if not allow_recurrent:
                    raise
                (program, states), tokens = _traced(model, batch, last_logits, True, progress), 1
        progress.stage("converting", 2 * len(program.graph.nodes))
        importer = _StepImport(program, progress, loaded, capacity, states)
        importer.tokens = tokens
        importer.fit_capacity(name, is_given)
        prefill = importer.graph(f"{name}_prefill")
        importer.tokens = 1
        return [prefill, importer.graph(f"{name}_decode")]


@contextlib.contextmanager
def _evaluating(model: Any, capacity: int) -> Iterator[None]:
    """The model in evaluation mode and without dynamic rotary scaling, for the time of the trace.

    That scaling is a branch on the positions, and changes nothing up to the model's original length.
    """
    with contextlib.ExitStack() as restore:
        for module in model.modules():
            set_within(restore, module, "training", False)
            kinds = getattr(module, "rope_type", None)
            if _without_dynamic(kinds) != kinds:
                if capacity > module.original_max_seq_len:
                    raise InvalidValueError(
                        f"dynamic rotary scaling changes past {module.original_max_seq_len} tokens, which a graph "
                        f"can't follow; pass a capacity of at most that, not {capacity}"
                    )
                set_within(restore, module, "rope_type", _without_dynamic(kinds))
        yield


def _without_dynamic(kinds: Any) -> Any:
    if isinstance(kinds, dict):
        return {key: _without_dynamic(kind) for key, kind in kinds.items()}
    return "default" if kinds == "dynamic" else kinds
