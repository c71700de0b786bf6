import numpy as np
import pytest

from ge_builder.compiler.launches import choice
from ge_builder.es import GraphBuilder
from ge_builder.executor import compiled, interpreter
from ge_builder.executor.ort import SegmentRunner
from tests.support.graphs import flatten, input_like, run


@pytest.fixture
def elsewhere(monkeypatch):
    """Gives small graphs compiled kernels too, and lists the operators that anything else then computes."""
    found = []

    def segment(step, *arguments):
        found.extend(node.op_type for node in step.nodes)
        return SegmentRunner(step, *arguments)

    def noting(function, op_of):
        return lambda first, *others: found.append(op_of(first).node.op_type) or function(first, *others)

    monkeypatch.setattr(choice, "LARGE_WEIGHTS", 0)
    monkeypatch.setattr(interpreter, "SegmentRunner", segment)
    monkeypatch.setattr(interpreter, "KernelRunner", noting(interpreter.KernelRunner, lambda step: step.op))
    monkeypatch.setattr(compiled, "evaluate", noting(compiled.evaluate, lambda op: op))
    return found


@pytest.fixture
def on_kernels(elsewhere, monkeypatch):
    """Computes `function(*arrays)` on compiled kernels alone: bound on one thread, then step by step on three."""

    def compute(function, *arrays, varies=0):
        results = []
        for threads in (1, 3):
            monkeypatch.setenv("GE_BUILDER_THREADS", str(threads))
            builder = GraphBuilder()
            inputs = [input_like(builder, index, array) for index, array in enumerate(arrays[:-1])]
            shape = [-1 if axis == varies and threads > 1 else size for axis, size in enumerate(arrays[-1].shape)]
            inputs.append(input_like(builder, len(inputs), arrays[-1], shape=shape))
            results.append(run(builder.build_and_reset(flatten(function(*inputs))), *arrays))
        assert not elsewhere
        for first, second in zip(*results, strict=True):
            assert first.tobytes() == second.tobytes()
        return results[0]

    return compute


@pytest.fixture
def normal(rng):
    return lambda dtype, *shape: rng.standard_normal(shape, np.float32).astype(dtype)
