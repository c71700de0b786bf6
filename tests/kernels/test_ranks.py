"""A layer whose weights are large enough for compiled kernels, on real ranks. This file is also their program."""

import os

import numpy as np

import ge_builder
from ge_builder.es import GraphBuilder
from ge_builder.ge_global import GeApi
from ge_builder.graph import DataType
from ge_builder.parallel import TensorParallel
from ge_builder.session import Session

HIDDEN, WIDTH, TOKENS = 512, 3001, (1, 9)


def arrays():
    rng = np.random.default_rng(1)
    shapes = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    weights = [(rng.standard_normal(shape, np.float32) / 30).astype(np.float16) for shape in shapes]
    return weights, rng.standard_normal((max(TOKENS), HIDDEN)).astype(np.float16)


def layer(rank, tokens, weights):
    builder = GraphBuilder()
    x = builder.create_input(0, data_type=DataType.DT_FLOAT16, shape=[1 if tokens == 1 else -1, HIDDEN])
    return builder.build_and_reset([TensorParallel(builder, rank, 2).gated_mlp("mlp", x, *weights)])


def test_simulate_equals_real_ranks_whatever_their_threads(monkeypatch):
    from ge_builder.kernels.program import Program
    from tests.support.jobs import launched

    with launched("-n", 2, __file__, variables={"GE_BUILDER_THREADS": "2"}) as job:
        _, errors = job.communicate(timeout=200)
    assert job.returncode == 0, errors
    runs, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda self: runs.append(self) or run(self))
    monkeypatch.setenv("GE_BUILDER_THREADS", "1")
    weights, x = arrays()
    gate, up, down = (weight.astype(np.float32) for weight in weights)
    expected = (x @ gate.T / (1 + np.exp(-x @ gate.T)) * (x @ up.T)) @ down.T
    for tokens in TOKENS:
        results = ge_builder.simulate([layer(rank, tokens, weights) for rank in range(2)], [[x[:tokens]]] * 2)
        for rank, (y,) in enumerate(results):
            assert y.numpy().tobytes() == np.load(f"{rank}_{tokens}.npy").tobytes()
            np.testing.assert_allclose(y.numpy(), expected[:tokens], atol=3e-3)
    assert len(runs) == 2 * (1 + 3)  # on each rank, the bound plan's three kernels are one call


if __name__ == "__main__":
    rank, (weights, x) = int(os.environ["RANK_ID"]), arrays()
    GeApi.ge_initialize({"ge.exec.rankTableFile": os.environ["RANK_TABLE_FILE"], "ge.exec.rankId": str(rank)})
    with Session() as session:
        for tokens in TOKENS:
            session.add_graph(tokens, layer(rank, tokens, weights))
            np.save(f"{rank}_{tokens}.npy", session.run_graph(tokens, [x[:tokens]])[0].numpy())
    GeApi.ge_finalize()
