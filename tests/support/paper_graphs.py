"""Graphs of any size, whose inputs and variables have only a type."""

from ge_builder.es import GraphBuilder
from ge_builder.graph import DataType
from ge_builder.parallel import Weight


def weightless(function, *shapes, dtype=DataType.DT_FLOAT16, name="g"):
    """The graph of `function(*inputs)`, which returns one tensor or a list, for inputs of these shapes."""
    builder = GraphBuilder(name)
    inputs = [builder.create_input(index, data_type=dtype, shape=shape) for index, shape in enumerate(shapes)]
    results = function(*inputs)
    return builder.build_and_reset(results if isinstance(results, list) else [results])


def variable(like, name, *shape, dtype=DataType.DT_FLOAT16):
    return like.get_owner_builder().create_variable(0, name, value=Weight(shape, dtype, name=name))
