"""Short ways to build and run a graph in a test."""

import numpy as np

from ge_builder.es import GraphBuilder, TensorHolder
from ge_builder.ge_global import GeApi
from ge_builder.graph import Tensor
from ge_builder.session import Session


def input_like(builder, index, array, **overrides):
    declared = {"data_type": Tensor.from_numpy(array).data_type, "shape": array.shape}
    return builder.create_input(index, **declared | overrides)


def flatten(results):
    return [results] if isinstance(results, TensorHolder) else [x for part in results for x in flatten(part)]


def graph_of(function, *arrays, name="g"):
    """The graph of `function(*inputs)`, with inputs declared like `arrays`."""
    builder = GraphBuilder(name)
    inputs = [input_like(builder, index, np.asarray(array)) for index, array in enumerate(arrays)]
    return builder.build_and_reset(flatten(function(*inputs)))


def run(graph, *feeds, **options):
    """The outputs of one run on one rank, as arrays."""
    GeApi.ge_initialize({"ge.exec.deviceId": "0"})
    with Session() as session:
        session.add_graph(0, graph)
        return [output.numpy() for output in session.run_graph(0, list(feeds), **options)]


def compute(function, *arrays):
    return run(graph_of(function, *arrays), *arrays)
