"""Saving and loading: how the cost of a node grows with the graph, and large weights beside NumPy's own files.

python -m benchmarks.files [--quick]
"""

from __future__ import annotations

import argparse
import math
import statistics
import tempfile
from pathlib import Path

import numpy as np
from google.protobuf import text_format

import ge_builder
from benchmarks._report import report, timed
from ge_builder.es import GraphBuilder
from ge_builder.es.all import Add, Relu
from ge_builder.formats.schema import ModelDef
from ge_builder.graph import DataType, DumpFormat, Graph

FORMATS = {".air": None, "ge_proto": DumpFormat.kTxt, "ge_onnx": DumpFormat.kOnnx}


def chain(nodes: int) -> Graph:
    builder = GraphBuilder("chain")
    x = first = builder.create_input(0, data_type=DataType.DT_FLOAT, shape=[8, 64])
    for index in range(nodes):
        x = Relu(x) if index % 2 else Add(x, first)
    return builder.build_and_reset([x])


def save(graph: Graph, dump_format: DumpFormat | None, path: Path) -> None:
    if dump_format is None:
        graph.save_to_air(path)
    else:
        path.write_text(graph.dump_to_stream(dump_format))


def growth(path: Path) -> None:
    """The sizes take turns and are timed for equally long, on a machine whose speed drifts."""

    def microseconds_per_node(nodes: int, dump_format: DumpFormat | None) -> float:
        graph, repeats = chain(nodes), range(10_000 // nodes)
        return sum(timed(save, graph, dump_format, path) + timed(ge_builder.load, path) for _ in repeats) / 10_000 * 1e6

    for name, dump_format in FORMATS.items():
        rounds = [[microseconds_per_node(nodes, dump_format) for nodes in (1_000, 10_000)] for _ in range(5)]
        few, many = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}, µs to save and load a node: {few:.0f} at 1,000 nodes, {many:.0f} at 10,000")
        report("  10,000 nodes against 1,000", statistics.median(b / a for a, b in rounds), at_most=1.5)


def text_against_protobuf(path: Path) -> None:
    save(chain(500), DumpFormat.kTxt, path)
    ours = min(timed(ge_builder.load, path) for _ in range(2))
    theirs = timed(lambda: text_format.Parse(path.read_text(), ModelDef()))
    report("loading ge_proto, against only parsing it with protobuf", ours / theirs, at_most=1)


def weights_against_numpy(path: Path) -> None:
    weight = np.random.default_rng(0).random(64 << 20, np.float32)
    builder = GraphBuilder("weights")
    graph = builder.build_and_reset([builder.create_const(weight)])
    ours = theirs = math.inf
    for attempt in range(3):  # new files each time, because ext4 flushes to the disk when one replaces another
        air, npy = path.with_name(f"{attempt}.air"), path.with_name(f"{attempt}.npy")
        ours = min(ours, timed(graph.save_to_air, air) + timed(ge_builder.load, air))
        theirs = min(theirs, timed(np.save, npy, weight) + timed(np.load, npy))
        air.unlink()
        npy.unlink()
    report("saving and loading 256 MB of weights, against np.save and np.load", ours / theirs, at_most=2)


def long_chain(path: Path) -> None:
    graph = chain(100_000)
    for name, dump_format in (FORMATS | {"readable": DumpFormat.kReadable}).items():
        elapsed = timed(save, graph, dump_format, path)
        print(f"a chain of 100,000 nodes as {name}: {elapsed:.1f} s, {path.stat().st_size / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out the chain of 100,000 nodes")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as folder:
        for measure in (growth, text_against_protobuf, weights_against_numpy, *([] if quick else [long_chain])):
            measure(Path(folder, "graph"))


if __name__ == "__main__":
    main()
