"""Weights and their origins, against NumPy and PyTorch."""

import json
import math
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import ge_builder
from ge_builder.error import DTypeError, FormatError, GeError, UnsupportedError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as op
from ge_builder.formats.schema import ModelDef
from ge_builder.graph import DataType, DumpFormat
from ge_builder.ir import Origin
from ge_builder.ir.weights import derived
from ge_builder.parallel import Linear, TensorParallel, Weight
from tests.support.graphs import run

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")


def holding(*weights):
    builder = GraphBuilder()
    tensors = [builder.create_const(weight) for weight in weights]
    tensors += [builder.create_variable(k, f"v{k}", value=weight) for k, weight in enumerate(weights)]
    return builder.build_and_reset(tensors)


def data_in(graph):
    return [node.attrs["value"] for node in graph._graph.nodes if "value" in node.attrs]


def origins(graph):
    return [data.origin for data in data_in(graph) if data.origin]


def counted(array, seen):
    def read(region):
        seen.extend(array[region].ravel().tolist())
        return array[region]

    return Weight(array.shape, array.dtype, read)


@st.composite
def shapes_of(draw, size):
    shape = []
    while size > 1 and len(shape) < 3:
        shape.append(draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return [*shape, size]


@settings(max_examples=200)
@given(st.data())
def test_any_chain_of_views_equals_numpy_and_reads_only_its_elements(data):
    array, seen = np.arange(120, dtype=np.int32).reshape(4, 6, 5), []
    weight = counted(array, seen)
    for step in data.draw(st.lists(st.sampled_from(["take", "index", "transpose", "reshape", "join"]), max_size=6)):
        axis = data.draw(st.integers(0, array.ndim - 1))
        low = data.draw(st.integers(0, array.shape[axis] - 1))
        part = (*[slice(None)] * axis, slice(low, data.draw(st.integers(low + 1, array.shape[axis]))))
        if step == "take" or (step == "index" and array.ndim > 1):
            part = part if step == "take" else (*part[:-1], low - array.shape[axis])
            array, weight = array[part], weight[part]
        elif step == "transpose":
            order = data.draw(st.permutations(range(array.ndim)))
            array, weight = array.transpose(order), weight.transpose(order)
        elif step == "reshape":
            shape = data.draw(shapes_of(array.size))
            array, weight = array.reshape(shape), weight.reshape(shape)
        elif step == "join" and array.size < 300:
            array, weight = np.concatenate([array[part], array], axis), Weight.concatenate([weight[part], weight], axis)
    assert not seen
    assert np.array_equal(weight.read(), array)
    assert sorted(seen) == sorted(array.ravel().tolist())
    whole = np.arange(120).reshape(4, 6, 5)
    for piece in weight._origin.pieces:
        box = array[tuple(slice(at, at + size) for at, size in zip(piece.at, piece.shape, strict=True))]
        assert piece.order is None or np.array_equal(whole[piece.region].transpose(piece.order), box)


def test_a_large_weight_is_read_in_blocks_and_each_conversion_rounds(rng):
    array, sizes = rng.standard_normal((1500, 2000), np.float32), []
    weight = Weight(array.shape, np.float32, lambda region: sizes.append(array[region].size) or array[region])
    got = weight.T.astype(ml_dtypes.bfloat16).astype(np.float32).read()
    assert np.array_equal(got, array.T.astype(ml_dtypes.bfloat16).astype(np.float32))
    assert sum(sizes) == array.size > max(sizes)


def test_a_reshape_of_too_many_pieces_is_refused():
    with pytest.raises(UnsupportedError, match="Reshape that"):
        Weight.concatenate([Weight([10**6, 2], "f4"), Weight([10**6, 3], "f4")], 1).reshape(-1)


def test_nothing_is_read_before_the_run():
    array, seen = np.arange(12, dtype=np.float32).reshape(3, 4), []
    graph = holding(counted(array, seen)[1:].T)
    ge_builder.check([graph])
    for dump_format in DumpFormat:
        graph.dump_to_stream(dump_format)
    assert not seen
    assert all(np.array_equal(x, array[1:].T) for x in run(graph))


def test_a_constant_is_read_once_for_all_its_plans(session):
    seen, builder = [], GraphBuilder()
    session.add_graph(0, builder.build_and_reset([builder.create_input(0) * counted(np.float32([3]), seen)]))
    assert [session.run_graph(0, [np.ones(n, np.float32)])[0].data for n in (1, 2)] == [[3], [3, 3]]
    assert seen == [3]


def test_a_source_is_an_object_or_a_name_and_never_a_shape():
    a, b = Weight([4, 2], "f4"), Weight([4, 2], "f4")
    named = [Weight([4, 2], "f4", name=name) for name in "wwv"]
    sources = [origin.sources for origin in origins(holding(a, a[2:].T, b, *named))[:6]]
    assert [sources.index(source) for source in sources] == [0, 0, 2, 3, 3, 5]
    for path in ("a", "b"):
        save_file({"w": np.zeros(2, np.float32)}, path)
    first, again, other = (Weight.from_safetensors(path, "w")._origin for path in "aab")
    assert first == again != other


@pytest.mark.parametrize("with_data", [False, True])
def test_origins_survive_files(with_data):
    array = np.arange(24, dtype=np.float32).reshape(4, 6)
    whole = Weight.of(array) if with_data else Weight([4, 6], "f4", name='层 "w"')
    graph = holding(Weight.concatenate([whole[2:].T, whole.reshape(6, 4)[:, :1]], 1).astype(np.float16))
    graph.save_to_air("g.air")
    ge_builder.load("g.air").save_to_air("again.air")
    for path in ("again.air", graph.dump_to_file(DumpFormat.kOnnx), graph.dump_to_file(DumpFormat.kTxt)):
        loaded = origins(ge_builder.load(path))
        assert loaded == origins(graph) and len(loaded) == 2
        assert loaded[0].sources[0].name == (whole.name or "")


def test_a_weightless_variable_runs_once_it_is_set_also_from_a_file(session):
    builder = GraphBuilder()
    builder.build_and_reset([op.Neg(builder.create_variable(0, "v", value=Weight([2], "f4")))]).save_to_air("g.air")
    session.add_graph(0, ge_builder.load("g.air"))
    session.set_variable("v", np.float32([1, 2]))
    assert session.run_graph(0, [])[0].data == [-1, -2]
    with pytest.raises(GeError, match="has no data"):
        run(holding(Weight([2], "f4")))


@pytest.mark.slow
def test_another_process_writes_the_same_named_source_and_imports_no_torch():
    program = """import sys; from ge_builder.es import GraphBuilder; from ge_builder.parallel import Weight
b = GraphBuilder(); b.build_and_reset([b.create_const(Weight([4], "f4", name="w")[2:])]).save_to_air("g.air")
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert origins(ge_builder.load("g.air")) == [Weight([4], "f4", name="w")[2:]._origin]


@pytest.mark.parametrize("damage", [{"pieces": []}, {"shape": "x"}, {"pieces": [[0, [3], [[[0, 1, 4]]], [0], []]]}])
def test_a_damaged_origin_is_refused(damage):
    holding(Weight([4], "f4")).save_to_air("g.air")
    model = ModelDef.FromString(Path("g.air").read_bytes())
    attr = model.graph[0].op[0].attr["_ge_builder_origin"]
    attr.s = json.dumps(json.loads(attr.s) | damage).encode()
    Path("g.air").write_bytes(model.SerializeToString())
    with pytest.raises(FormatError, match="Const_0: the origin of its weight is damaged"):
        ge_builder.load("g.air")


def test_a_loaded_weight_is_divided_without_its_source():
    array = np.arange(12, dtype=np.float32).reshape(3, 4)
    whole = Weight.of(array)
    holding(whole[1:]).save_to_air("g.air")
    data = data_in(ge_builder.load("g.air"))[0]
    part = derived(lambda x: Origin.join([x.take([slice(1, 2)]), x], 0), data)
    assert part.origin == Weight.concatenate([whole[2:], whole[1:]])._origin
    assert np.array_equal(part.read(), array[[2, 1, 2]])


def test_layers_name_the_parts_of_plain_arrays(rng):
    gate, up, down = (rng.standard_normal(shape, np.float32) for shape in ((4, 12), (4, 12), (12, 4)))

    def build(rank, world_size):
        builder = GraphBuilder()
        x = builder.create_input(0, data_type=DataType.DT_FLOAT, shape=[1, 12])
        y = TensorParallel(builder, rank, world_size).gated_mlp("mlp", x, Linear(gate, gate[:, 0]), up, down)
        return origins(builder.build_and_reset([y]))

    whole, second = build(0, 1), build(1, 2)
    assert [x.sources[0] for x in whole] == [x.sources[0] for x in second]
    assert [(x.region[0], x.order, x.at) for x in second[0].pieces] == [(slice(2, 4), (0, 1), (k, 0)) for k in (0, 2)]
    assert [source.zeros for source in second[1].sources] == [False, True]
    up[:] = 1
    assert [a == b for a, b in zip(build(0, 1)[0].sources, whole[0].sources, strict=True)] == [True, False]


@pytest.mark.parametrize(
    "name", ["float32", "float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "uint16", "bool"]
)
def test_torch_tensors_of_every_dtype_are_copied(name):
    whole = torch.arange(12).reshape(3, 4).to(getattr(torch, name))
    tensors = [whole.requires_grad_(whole.is_floating_point()), whole.T[1::2], whole[1, 2], whole[:1].expand(2, 4)]
    expected = [x.detach().double().tolist() for x in tensors] * 2
    graph = holding(*tensors)
    whole.data.copy_(torch.zeros(3, 4))
    results = run(graph)
    assert {x.dtype.name for x in results} == {name}
    assert [x.astype(np.float64).tolist() for x in results] == expected


def test_a_view_of_a_torch_tensor_is_a_part_of_it_also_without_elements():
    whole = torch.nn.Parameter(torch.empty(10**6, 10**6, dtype=torch.bfloat16, device="meta"))
    found = data_in(holding(whole, whole[8:].T, whole.detach(), torch.empty_like(whole)))
    assert not any(data.present for data in found) and math.prod(found[0].shape) == 10**12
    assert found[1].origin == Weight.of(whole)[8:].T._origin
    assert found[2].origin == found[0].origin != found[3].origin


def test_a_shared_tensor_is_not_copied_and_a_foreign_dtype_is_named():
    tensor = torch.ones(4, 4, dtype=torch.bfloat16)
    assert data_in(holding(Weight.of(tensor, "w", share=True)[1:]))[0].array.ctypes.data == tensor[1:].data_ptr()
    with pytest.raises(DTypeError, match="float8_e4m3fnuz"):
        holding(tensor.to(torch.float8_e4m3fnuz))
