"""Any causal model that transformers has: imported as one graph, and then partitioned. Only this needs torch."""

from __future__ import annotations

from checkpoint import Checkpoint
from settings import ModelError

import ge_builder
from ge_builder.error import GeError
from ge_builder.graph import DataType, Graph


def partitioned(model: Checkpoint, world_size: int, dtype: DataType, capacity: int) -> tuple[ge_builder.Partition, ...]:
    """The ranks' prefill graphs and their decode graphs. Each takes token ids and how many tokens come before them."""
    try:
        graphs = ge_builder.from_transformers(
            model.folder,
            capacity=capacity,
            dtype=dtype,
            weights=model.has_weights,
            last_logits=True,
            allow_recurrent=True,
        )
    except GeError as error:
        raise ModelError(f"{model.why_imported}, and importing the model failed: {error}") from None
    return ge_builder.partition(graphs, world_size)


def takes_one_token(graph: Graph) -> bool:
    return list(graph.find_node_by_name("input_ids").get_output_desc(0).get_shape()) == [1, 1]
