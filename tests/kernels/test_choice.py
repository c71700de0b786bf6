"""Which graphs get compiled kernels, what happens without them, and the cache of machine code."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from ge_builder import simulate
from ge_builder.compiler.launches import choice
from ge_builder.error import GeWarning
from ge_builder.es import all as ge
from ge_builder.kernels import machine, products
from ge_builder.kernels.launch import Buffer, Launch
from tests.kernels.rounding import F16, assert_rounded_once, wide
from tests.support.graphs import compute, graph_of

PROGRAM = """
import json, logging, sys
import numpy as np
from ge_builder.es import GraphBuilder
from ge_builder.ge_global import GeApi
from ge_builder.session import Session

def total(size):
    builder = GraphBuilder()
    x = builder.create_input(0)
    session.add_graph(size, builder.build_and_reset([x @ builder.create_const(np.ones((size, size), np.float16))]))
    return float(session.run_graph(size, [np.ones((1, size), np.float16)])[0].numpy().sum(dtype=float))

GeApi.ge_initialize({"ge.exec.deviceId": "0"})
session, logged = Session(), []
logging.getLogger("ge_builder").setLevel(logging.DEBUG)
logging.getLogger("ge_builder").addFilter(lambda record: logged.append(record.getMessage()))
small, is_imported = total(512), "llvmlite" in sys.modules
print(json.dumps([small, is_imported, total(2048), sum("compiled the kernel" in line for line in logged)]))
"""


def compilations(cache):
    variables = os.environ | {"GE_BUILDER_CACHE_DIR": str(cache), "GE_BUILDER_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    small, is_imported, large, count = json.loads(done.stdout)
    assert (small, is_imported, large) == (512**2, False, 2048**2)
    return count


@pytest.mark.slow
def test_only_large_weights_load_the_compiler_and_its_cache_survives_damage(tmp_path):
    count = compilations(tmp_path)
    files = sorted((tmp_path / "kernels").iterdir())
    assert count == len(files) > 1
    assert compilations(tmp_path) == 0
    files[0].write_bytes(files[1].read_bytes())
    files[1].write_bytes(files[1].read_bytes()[:-9])
    assert compilations(tmp_path) == 2
    assert compilations(files[0]) == count  # no folder can be made there


def test_without_the_extra_a_graph_that_would_gain_runs_and_says_so_once(monkeypatch, normal, recwarn):
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    monkeypatch.setattr(choice, "obstacle", machine.obstacle.__wrapped__)
    choice._warn_once.cache_clear()
    x, weight = normal(F16, 1, 2048), normal(F16, 2048, 1024)
    compute(ge.MatMul, x, weight[:, :64])
    assert not recwarn
    for _ in range(2):
        assert_rounded_once(compute(ge.MatMul, x, weight)[0], wide(x) @ wide(weight), F16)
    (warning,) = recwarn
    assert warning.category is GeWarning
    assert "pip install 'ge-builder[fast]'" in str(warning.message)


@pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
def test_a_form_without_a_kernel_is_computed_as_before(elsewhere, normal):
    x, weight = normal(np.float32, 5, 3), normal(np.float32, 5, 4)
    (y,) = compute(lambda x, w: ge.Tanh(ge.MatMul(x, w, transpose_x1=True)) * 2.0, x, weight)
    np.testing.assert_allclose(y, np.tanh(x.T @ weight) * 2, atol=1e-5)
    assert elsewhere == ["MatMul", "Tanh"]


def test_merged_collectives_stand_between_kernels(elsewhere, normal):
    def reduced(x):
        return [-ge.HcomAllReduce(y, reduction="sum", group="hccl_world_group", fusion=1) for y in (x + x, x * x)]

    a, b = normal(F16, 5), normal(F16, 5)
    for sums, squares in simulate([graph_of(reduced, a)] * 2, [[a], [b]]):
        np.testing.assert_array_equal(sums.numpy(), -(2 * a + 2 * b))
        np.testing.assert_array_equal(squares.numpy(), -(a * a + b * b))
    assert not elsewhere


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "nibbles"])
def test_products_compile_for_arm_to_its_vector_instructions_alone(dtype):
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        arm = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine("tsv110")
    except RuntimeError:
        pytest.skip("this llvmlite has no back end for Arm")
    sizes = dict.fromkeys(("rows", "inner", "columns", "group", "group_stride", "column_stride"), 8)
    buffers = {"x": Buffer(0, "float16"), "weight": Buffer(1, dtype), "y": Buffer(2, "bfloat16")}
    launch = Launch(products.product, is_transposed=True, is_exact=False, **buffers, **sizes)
    machine_code = machine.compile_module(launch.write().module("product"), arm)
    assert int.from_bytes(machine_code[18:20], "little") == 183  # ELF's number for Arm64
    assert not any(helper in machine_code for helper in (b"__extend", b"__trunc", b"__gnu_", b"fmaf"))
