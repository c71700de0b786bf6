"""Give segments ONNX Runtime sessions, with a bounded number of thread pools.

Each session with several threads has a pool of its own, and ONNX Runtime's global pool would break the program's own
sessions. So only a few models get such a session. All others become the branches of one combined model, which costs
some tens of microseconds a run. Either way a model runs on the same number of threads, and gives the same bits.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ge_builder._onnxruntime import new_session, onnxruntime

if TYPE_CHECKING:
    import onnx

_OWN_POOLS = 4
_lock = threading.Lock()
_sessions: weakref.WeakValueDictionary[tuple[bytes, int], Any] = weakref.WeakValueDictionary()
_pooled: weakref.WeakSet[Any] = weakref.WeakSet()
_combined: weakref.WeakValueDictionary[int, _Combined] = weakref.WeakValueDictionary()


def session_for(model: bytes, threads: int, is_hot: bool = False) -> Any:
    """A session for `model`, which equal models share. With several threads it may be a `CombinedPart`.

    All but one of the own pools are kept for hot models: those that run often and briefly, as a decoding step's do.
    """
    with _lock:
        session = _sessions.get((model, threads))
        if session is None:
            if threads == 1 or len(_pooled) < (_OWN_POOLS if is_hot else 1):
                session = new_session(model, threads)
                if threads > 1:
                    _pooled.add(session)
            else:
                new_session(model)  # a model that does not load must not spoil the combined one
                session = CombinedPart(model, _combined.setdefault(threads, _Combined(threads)))
            _sessions[model, threads] = session
        return session


class _Entry(NamedTuple):
    """How to run one branch of a combined model."""

    session: Any
    names: Mapping[str, str]
    """The combined model's name for each of the branch's inputs and outputs."""
    fixed: Mapping[str, Any]
    """The conditions that select the branch, and an empty tensor for each input that it does not read."""


class CombinedPart:
    """One model within the combined one. It has the two methods of a session that run it on tensors."""

    def __init__(self, model: bytes, combined: _Combined) -> None:
        self.model, self._combined = model, combined
        self.entry: _Entry | None = None
        combined.branches.add(self)

    def run(self, outputs: Sequence[str], feeds: Mapping[str, Any]) -> Any:
        session, names, fixed = self.entry or self._combined.build(self)
        return session.run([names[name] for name in outputs], {**fixed, **{names[k]: x for k, x in feeds.items()}})

    def run_with_ort_values(self, outputs: Sequence[str], feeds: Mapping[str, Any]) -> Any:
        session, names, fixed = self.entry or self._combined.build(self)
        feeds = {**fixed, **{names[name]: value for name, value in feeds.items()}}
        return session.run_with_ort_values([names[name] for name in outputs], feeds)


class _Combined:
    """The branches that share one session. It is built again when a new branch first runs."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self.branches: weakref.WeakSet[CombinedPart] = weakref.WeakSet()

    def build(self, wanted: CombinedPart) -> _Entry:
        import onnx

        with _lock:
            branches = list(self.branches)
            models = [onnx.ModelProto.FromString(branch.model) for branch in branches]
            depth, inputs, outputs = _depth(models), dict[str, int](), dict[str, int]()
            names = [_rename_ports(model.graph, inputs, outputs) for model in models]
            session = new_session(_combine(models, inputs, outputs).SerializeToString(), self._threads)
            empty = {name: _tensor([], kind) for name, kind in inputs.items()}
            truth = [_tensor(bit, onnx.TensorProto.BOOL) for bit in (0, 1)]
            for index, (branch, ports) in enumerate(zip(branches, names, strict=True)):
                conditions = {f"@bit{bit}": truth[index >> bit & 1] for bit in range(depth)}
                own = {key: name if name in inputs else f"{name}/{depth - 1}" for key, name in ports.items()}
                branch.entry = _Entry(session, own, empty | conditions)
            assert wanted.entry is not None
            return wanted.entry


def _tensor(value: Any, onnx_type: int) -> Any:
    """An OrtValue made from unsigned integers of the same width, since ONNX Runtime takes no bfloat16 array."""
    from onnx.helper import tensor_dtype_to_np_dtype

    bits = np.array(value, f"u{tensor_dtype_to_np_dtype(onnx_type).itemsize}")
    return onnxruntime().OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx_type)


def _depth(models: Sequence[object]) -> int:
    return max(1, (len(models) - 1).bit_length())


def _rename_ports(graph: onnx.GraphProto, inputs: dict[str, int], outputs: dict[str, int]) -> dict[str, str]:
    """Name a graph's inputs and outputs by dtype and position, so that branches share them, and record their dtypes."""
    names, used = {}, Counter[str]()
    for side, ports, known in (("in", graph.input, inputs), ("out", graph.output, outputs)):
        for port in ports:
            kind = port.type.tensor_type.elem_type
            used[stem := f"@{side}{kind}"] += 1
            names[port.name] = f"{stem}.{used[stem]}"
            known[names[port.name]] = kind
    _rename(graph, names)
    del graph.input[:]
    return names


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for port in graph.output:
        port.name = names.get(port.name, port.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)


def _combine(models: Sequence[onnx.ModelProto], inputs: dict[str, int], outputs: dict[str, int]) -> onnx.ModelProto:
    """A binary tree of If nodes, whose conditions are the bits of a model's index. Unused outputs are empty."""
    import onnx
    from onnx import helper

    def ports(types: Iterable[tuple[str, int]]) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(name, kind, None) for name, kind in types]

    graphs, stub = [model.graph for model in models], onnx.GraphProto(name="stub")
    for graph in (*graphs, stub):
        for name in outputs.keys() - {port.name for port in graph.output}:
            graph.initializer.add(name=name, data_type=outputs[name], dims=[0])
        del graph.output[:]
        graph.output.extend(ports(outputs.items()))
    for bit in range(_depth(models)):
        results = [f"{name}/{bit}" for name in outputs]
        # An odd graph out is never chosen by a set bit, so a stub stands in for its sibling.
        graphs += [stub] * (len(graphs) % 2)
        pairs = [graphs[start : start + 2] for start in range(0, len(graphs), 2)]
        nodes = [helper.make_node("If", [f"@bit{bit}"], results, else_branch=p[0], then_branch=p[1]) for p in pairs]
        result_ports = ports(zip(results, outputs.values(), strict=True))
        graphs = [helper.make_graph([node], "tree", [], result_ports) for node in nodes]
    conditions = [(f"@bit{bit}", onnx.TensorProto.BOOL) for bit in range(_depth(models))]
    graphs[0].input.extend(ports([*inputs.items(), *conditions]))
    opsets = {opset.domain: opset for model in models for opset in model.opset_import}
    return helper.make_model(graphs[0], opset_imports=list(opsets.values()), ir_version=models[0].ir_version)


def _forget_after_fork() -> None:
    """The parent's pools have no threads in a forked child, so new models there get new sessions."""
    global _lock
    _lock = threading.Lock()
    for cache in (_sessions, _pooled, _combined):
        cache.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
