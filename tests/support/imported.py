"""Running imported graphs on torch's tensors."""

import itertools
from collections import Counter

import numpy as np
import torch
from huggingface_hub import snapshot_download

import ge_builder
from tests.support.environment import require


def folder_of(name):
    try:
        return snapshot_download(name, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"])
    except Exception as error:
        require(False, f"{name} can't be downloaded: {error}")


def run(graph, *inputs):
    return [tensor.numpy() for tensor in ge_builder.simulate([graph], [[np.asarray(x) for x in inputs]])[0]]


def assert_same(actual, expected, what="", tolerance=1e-4):
    """The dtype, the shape and the elements of an array are those of a torch tensor."""
    expected = torch.as_tensor(expected).detach()
    assert (actual.dtype.name, actual.shape) == (str(expected.dtype).removeprefix("torch."), expected.shape), what
    np.testing.assert_allclose(actual.astype(float), expected.double(), rtol=tolerance, atol=tolerance, err_msg=what)


def operators_of(graph):
    return Counter(node.type for node in graph.get_all_nodes())


class Generator:
    """The graphs of `from_transformers` in one session."""

    def __init__(self, graphs):
        self._simulator = ge_builder.Simulator(1)
        for graph_id, graph in enumerate(graphs):
            self._simulator.add_graph(graph_id, lambda *_, graph=graph: graph)

    def step(self, ids, start):
        """The logits of `ids`, from the decode graph if there is one token."""
        ids = np.ascontiguousarray(ids)
        return self._simulator.run_graph(int(ids.shape[1] == 1), [[ids, np.array([start])]])[0][0].numpy()

    def logits(self, ids):
        """The logits of all of `ids`: two prefills, then two tokens one by one."""
        count = ids.shape[1]
        cuts = [0, count - 4, count - 2, count - 1, count]
        return np.concatenate([self.step(ids[:, a:b], a) for a, b in itertools.pairwise(cuts)], 1)
