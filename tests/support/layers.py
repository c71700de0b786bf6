"""Running tensor-parallel layers on several ranks, and proving them."""

import numpy as np

import ge_builder
from ge_builder.es import GraphBuilder
from ge_builder.parallel import TensorParallel
from tests.support.graphs import flatten, input_like


def builder_of(layer, *arrays, open_axis=None, **options):
    def build(rank, world_size):
        builder = GraphBuilder()
        inputs = [input_like(builder, index, array) for index, array in enumerate(arrays)]
        if open_axis is not None:
            inputs[0].set_shape([-1 if axis == open_axis else size for axis, size in enumerate(arrays[0].shape)])
        return builder.build_and_reset(flatten(layer(TensorParallel(builder, rank, world_size, **options), *inputs)))

    return build


def on_ranks(world_size, layer, *arrays, **options):
    """Each rank's first output."""
    graphs = [builder_of(layer, *arrays, **options)(rank, world_size) for rank in range(world_size)]
    assert ge_builder.check(graphs).ok
    return [outputs[0].numpy() for outputs in ge_builder.simulate(graphs, [arrays] * world_size)]


def assert_all_close(results, expected, tolerance=1e-5):
    for result in results:
        np.testing.assert_allclose(result, expected, atol=tolerance, rtol=tolerance)


def assert_proved(world_size, layer, *arrays, **options):
    build = builder_of(layer, *arrays, **options)
    proof = ge_builder.prove(build(0, 1), [build(rank, world_size) for rank in range(world_size)])
    assert proof.ok, str(proof)
