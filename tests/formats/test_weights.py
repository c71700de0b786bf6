"""Weights in the file, beside it, and not at all."""

import os
import shutil
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import ge_builder
from ge_builder.error import FormatError, GeError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as op
from ge_builder.formats import tensors
from ge_builder.formats.schema import ModelDef
from ge_builder.graph import DataType, DumpFormat
from ge_builder.parallel import Weight
from tests.support.graphs import graph_of, run

ONES = np.ones(4096, np.float32)


def parsed(path):
    return ModelDef.FromString(Path(path).read_bytes())


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(tensors, "PROTOBUF_LIMIT", ONES.nbytes + 1)


def scaled(factor, name="g"):
    return graph_of(lambda x: x * (ONES * factor), ONES, name=name)


def test_past_the_limit_weights_go_beside_the_file_and_move_with_it(low_limit):
    for rank in (0, 1):
        scaled(rank + 2, "../层/g").save_to_air(f"out/rank{rank}.air")
    const = parsed("out/rank1.air").graph[0].op[1]
    assert const.attr["location"].s.decode() == "air_weight/rank1/Const_.._层_g_Const_0_file"
    assert (const.attr["length"].i, const.attr["value"].t.data) == (ONES.nbytes, b"")
    shutil.move("out", "moved")
    assert [run(ge_builder.load(f"moved/rank{rank}.air"), ONES)[0][0] for rank in (0, 1)] == [2, 3]


def test_weights_that_fit_again_come_back_into_the_file(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tensors, "PROTOBUF_LIMIT", 0)
        scaled(2).save_to_air("big/g.air")
    ge_builder.load("big/g.air").save_to_air("small/g.air")
    shutil.rmtree("big")
    assert run(ge_builder.load("small/g.air"), ONES)[0][0] == 2


def test_names_that_differ_only_in_punctuation_get_their_own_files(low_limit):
    builder = GraphBuilder()
    variables = [builder.create_variable(k, name, value=ONES * k) for k, name in enumerate(["a/b", "a:b", "A_b"])]
    builder.build_and_reset(variables).save_to_air("g.air")
    assert [x[0] for x in run(ge_builder.load("g.air"))] == [0, 1, 2]


def versioned(version, fail=lambda: None):
    builder = GraphBuilder()
    first = builder.create_variable(0, "a", value=ONES * version)
    last = builder.create_variable(1, "z", shape=[4096], data_type=np.float32, value=lambda: fail() or ONES * version)
    return builder.build_and_reset([first, last])


def versions_in(path):
    return [x[0] for x in run(ge_builder.load(path))]


def weight_files():
    return [path for path in Path("air_weight").rglob("*") if path.is_file()]


def interrupt(*arguments):
    raise KeyboardInterrupt


def test_a_save_that_fails_at_any_step_leaves_the_old_model_whole(low_limit, monkeypatch):
    versioned(1).save_to_air("g.air")
    with pytest.raises(KeyboardInterrupt):
        versioned(2, interrupt).save_to_air("g.air")
    for step in range(5):  # two weights are written, then moved, and last the model is
        steps, replace = iter(range(5)), os.replace
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(
                os, "replace", lambda *paths, n=step, s=steps, r=replace: (interrupt if next(s) == n else r)(*paths)
            )
            versioned(2).save_to_air("g.air")
        assert (versions_in("g.air"), len(weight_files())) == ([1, 1], 2)


def test_a_later_save_deletes_the_old_weights_and_no_others(low_limit, monkeypatch):
    versioned(1).save_to_air("g.air")
    os.rename("g.air", "kept.air")
    Path("air_weight/g/.saving-killed").mkdir()
    Path("air_weight/g/.saving-killed/lock").touch()
    for version in (2, 3):
        versioned(version).save_to_air("g.air")
    ge_builder.load("g.air").save_to_air("g.air")
    assert (versions_in("g.air"), len(weight_files())) == ([3, 3], 4)
    monkeypatch.setattr(tensors, "PROTOBUF_LIMIT", 2**31)
    versioned(4).save_to_air("g.air")
    assert (versions_in("g.air"), versions_in("kept.air"), len(weight_files())) == ([4, 4], [1, 1], 2)


@pytest.mark.parametrize("location", ["loop/../link", "absent/../loop/../link", "loop/../up/outside", "loop"])
def test_a_loop_of_links_does_not_lead_out_of_the_folder(location):
    file_constant(location, [4096], DataType.DT_FLOAT).save_to_air("in/g.air")
    ONES.tofile("outside")
    for name, target in (("link", "../outside"), ("up", ".."), ("loop", "loop")):
        Path("in", name).symlink_to(target)
    with pytest.raises(FormatError, match=r"loop of links|leaves the graph file's folder"):
        run(ge_builder.load("in/g.air"))


@pytest.mark.parametrize("size", [4, (1 << 20) + 1])
def test_a_buffer_that_is_filled_again_does_not_change_earlier_weights(size):
    buffer, builder = np.empty(size, np.float32), GraphBuilder()
    views = [lambda: buffer, lambda: np.broadcast_to(buffer, size), lambda: np.broadcast_to(buffer[:1], size)]
    tensors = []
    for view in views * 2:
        k = len(tensors)
        fill = lambda k=k, view=view: buffer.fill(k) or view()  # noqa: E731
        tensors.append(builder.create_variable(k, f"v{k}", shape=[size], data_type=np.float32, value=fill))
        tensors += [builder.create_const(fill(k + 1)), builder.create_const(Weight.of(fill(k + 2)))]
    graph = builder.build_and_reset([x[-1] for x in tensors])
    graph.save_to_air("g.air")
    assert run(graph) == run(ge_builder.load("g.air")) == list(range(18))


def test_a_broadcast_or_a_window_is_held_at_the_size_of_its_memory():
    row, builder = np.arange(4000, dtype=np.float32), GraphBuilder()
    tracemalloc.start()
    views = [np.broadcast_to(row, (10**6, 4000)), np.lib.stride_tricks.sliding_window_view(row, 2000)[::-1]]
    held = [builder.create_const(view)._value.type.value for view in views]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    expected = [view[:3].copy() for view in views]
    row[:] = 0
    assert peak < 10**6 and all(np.array_equal(x[:3], y) for x, y in zip(held, expected, strict=True))


def test_a_missing_weight_file_stops_only_the_run_and_a_short_one_the_load(low_limit):
    scaled(2).save_to_air("g.air")
    (weight,) = Path("air_weight/g").iterdir()
    weight.write_bytes(b"1234")
    with pytest.raises(FormatError, match=r"g\.air: Const_0: .* takes 16384 bytes, but .* has 4"):
        ge_builder.load("g.air")
    weight.unlink()
    graph = ge_builder.load("g.air")
    with pytest.raises(GeError, match=f"{weight.name}, which is missing"):
        run(graph, ONES)


@pytest.mark.parametrize("location", ["../outside", "air_weight/../../outside", "{cwd}/outside", "link", "\0"])
def test_a_weight_path_must_not_leave_the_file_s_folder(location, low_limit):
    scaled(2).save_to_air("in/g.air")
    ONES.tofile("outside")
    Path("in/link").symlink_to("../outside")
    model = parsed("in/g.air")
    model.graph[0].op[1].attr["location"].s = location.format(cwd=Path.cwd()).encode()
    Path("in/g.air").write_bytes(model.SerializeToString())
    with pytest.raises(FormatError, match="leaves the graph file's folder"):
        ge_builder.load("in/g.air")


def file_constant(path, shape, dtype):
    builder = GraphBuilder()
    return builder.build_and_reset([op.FileConstant(builder, file_path=path, shape=shape, dtype=dtype)])


def test_a_loaded_file_constant_is_read_from_the_file_s_folder_only():
    file_constant("w.bin", [2], DataType.DT_FLOAT).save_to_air("in/good.air")
    file_constant("../w.bin", [2], DataType.DT_FLOAT).save_to_air("in/bad.air")
    np.float32([1, 2]).tofile("in/w.bin")
    np.float32([3, 4]).tofile("w.bin")
    assert run(ge_builder.load("in/good.air"))[0].tolist() == [1, 2]
    with pytest.raises(FormatError, match="leaves the graph file's folder"):
        run(ge_builder.load("in/bad.air"))


@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
def test_int4_is_packed_two_to_a_byte():
    builder = GraphBuilder()
    builder.build_and_reset([builder.create_const(np.array([1, -2, 7], ml_dtypes.int4))]).save_to_air("g.air")
    assert parsed("g.air").graph[0].op[0].attr["value"].t.data == b"\xe1\x07"
    Path("w.bin").write_bytes(b"\xe1\x07")
    assert run(file_constant("w.bin", [3], DataType.DT_INT4))[0].tolist() == [1, -2, 7]


def test_a_weight_of_the_wrong_length_is_kept_and_refused_at_the_run():
    scaled(2).save_to_air("g.air")
    model = parsed("g.air")
    model.graph[0].op[1].attr["value"].t.data = b"1234"
    Path("g.air").write_bytes(model.SerializeToString())
    ge_builder.load("g.air").save_to_air("again.air")
    assert parsed("again.air") == model
    with pytest.raises(GeError, match=r"has 4 bytes, but float32\[4096\] takes 16384"):
        run(ge_builder.load("g.air"), ONES)


def test_only_saving_loads_a_lazy_variable():
    calls = []
    builder = GraphBuilder()
    v = builder.create_variable(
        0, "v", shape=[2], data_type=DataType.DT_FLOAT, value=lambda: calls.append(1) or ONES[:2]
    )
    graph = builder.build_and_reset([v])
    paths = [graph.dump_to_file(dump_format) for dump_format in DumpFormat]
    assert not calls
    for path in paths[:2]:
        with pytest.raises(GeError, match=r"weight of v .* was not dumped"):
            run(ge_builder.load(path))
    graph.save_to_air("g.air")
    assert (len(calls), run(ge_builder.load("g.air"))[0].tolist()) == (1, [1, 1])


def test_saving_copies_no_weight_and_loading_copies_it_once(rng):
    weight = rng.integers(0, 255, 16 << 20, np.uint8)
    builder = GraphBuilder()
    graph = builder.build_and_reset([builder.create_const(weight)])
    tracemalloc.start()
    try:
        graph.save_to_air("g.air")
        saving = tracemalloc.get_traced_memory()[1]
        loaded = ge_builder.load("g.air")
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert saving < 0.2 * weight.nbytes and loading < 1.2 * weight.nbytes
    assert parsed("g.air").graph[0].op[0].attr["value"].t.data == weight.tobytes()
    assert np.array_equal(run(loaded)[0], weight)
