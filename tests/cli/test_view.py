"""`ge-builder view`, and what the real Netron draws in Chromium."""

import contextlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import netron
import onnx
import pytest
from playwright.sync_api import expect, sync_playwright

from ge_builder.es import GraphBuilder
from ge_builder.es import all as op
from ge_builder.formats.folded_drawing import folded_drawing
from ge_builder.graph import DataType, DumpFormat
from samples.hcom_tp import make_pfa_hcom_graph
from tests.cli.test_show_and_convert import invoke
from tests.support import ge_graphs
from tests.support.environment import require, shared
from tests.support.processes import cli, environment
from tests.support.stacks import saved

FLAGS = "gpu quic background-networking component-update sync"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def viewing(*arguments, **variables):
    """The first line that the command prints, its address, and the rest of its output."""
    command = [sys.executable, "-m", "ge_builder", "view", "--no-browser", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, env=environment(**variables), stdout=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in iter(process.stdout.readline, "") if line.startswith("Serving"))
            yield line, re.search(r"http://127\.0\.0\.1:\d+", line)[0], process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    require(chromium, "chromium is not on the path")
    flags = ["--no-first-run", *(f"--disable-{flag}" for flag in FLAGS.split())]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=flags) as browser:
        yield browser


@contextlib.contextmanager
def page_at(browser, address, is_ours=True):
    """The drawn page. One that we serve must ask nothing of any other host, and keep no cookie."""
    with browser.new_context() as context:
        requested = []
        context.on("request", lambda request: requested.append(request.url))
        context.route(
            "**/*", lambda route: route.continue_() if route.request.url.startswith(address) else route.abort()
        )
        if not is_ours:
            context.add_cookies([{"name": "consent", "value": "1", "url": address}])
        page = context.new_page()
        page.set_default_timeout(60_000)
        released = re.search(r'name="date" content="(\S+)', Path(netron.__file__).with_name("index.html").read_text())
        page.clock.set_system_time(released[1])  # half a year later Netron draws nothing until it is updated
        page.goto(address)
        page.wait_for_selector("body.default .graph-node")
        yield page
        if is_ours:
            assert [url for url in requested if not url.startswith((address, "blob:", "data:"))] == []
            assert context.cookies() == []


@contextlib.contextmanager
def drawn(browser, *arguments):
    with viewing(*arguments) as (_, address, _), page_at(browser, address) as page:
        yield page


def names(page, prefix):
    return [x.get_attribute("id").removeprefix(prefix) for x in page.locator(f"#canvas [id^='{prefix}']").all()]


def edges(page):
    return {x.get_attribute("id").removeprefix("edge-") for x in page.locator(".edge-path").all()}


def labels(page):
    return [x.text_content() for x in page.locator(".edge-label").all()]


def properties(page, node):
    page.locator(f"[id='node-name-{node}'] .node-item").first.click()
    page.wait_for_selector(f"#sidebar >> text={node}")
    return page.inner_text("#sidebar")


def test_the_sample_is_drawn_with_names_shapes_and_its_all_reduce(browser):
    with drawn(browser, make_pfa_hcom_graph.build_graph(2).dump_to_file(DumpFormat.kOnnx)) as page:
        inputs, nodes = names(page, "input-name-"), names(page, "node-name-")
        assert inputs == ["query", "key", "value", "projection", "residual", "gamma"]
        assert len(nodes) == 7 and edges(page) == {*inputs, *(f"{node}:0" for node in nodes)}
        assert len(labels(page)) == 13 and {"2×128×256", "256×512", "2×128×512"} < set(labels(page))
        text = properties(page, "HcomAllReduce_5")
        assert "sum" in text and "hccl_world_group" in text and re.search(r"make_pfa_hcom_graph\.py:\d+", text)


def test_a_subgraph_of_ge_s_air_opens_from_its_node(browser):
    with drawn(browser, shared("fixtures/ge/if/if.air")) as page:
        assert edges(page) == {"cond", "x", "If_0:0"}
        page.locator("#node-name-then_g .node-item", has_text="Show Graph").click()
        page.wait_for_selector("#node-name-Add_1")
        assert edges(page) == {"then_g/then_g_x", "then_g/Const_0:0", "then_g/Add_1:0"}


@pytest.fixture
def chinese():
    builder = GraphBuilder("模型")
    x = builder.create_input(0, name="输入", data_type=DataType.DT_FLOAT, shape=[-1, 4])
    return builder.build_and_reset([op.HcomAllReduce(x, reduction="sum", group="通信组")])


def test_chinese_names_are_drawn_from_ge_proto(browser, chinese):
    with drawn(browser, chinese.dump_to_file(DumpFormat.kTxt, "模型 <b>&'#%")) as page:
        assert page.text_content(".graph-input text") == "输入"
        assert labels(page) == ["?×4", "?×4"] and "通信组" in properties(page, "HcomAllReduce_0")


def is_on_one_screen(page):
    """The nodes are drawn before the page is fitted to the window, so this waits for it."""
    deadline, screen = time.monotonic() + 30, page.viewport_size
    while time.monotonic() < deadline:
        box = page.locator("#origin").bounding_box()
        if 0 <= box["x"] <= screen["width"] - box["width"] and 0 <= box["y"] <= screen["height"] - box["height"]:
            return True
        time.sleep(0.05)
    return False


@pytest.mark.slow
def test_a_large_graph_is_folded_and_a_layer_opens_on_one_screen(browser):
    with drawn(browser, saved("g.air", 80, size=2, name="<b>层")) as page:
        assert page.locator(".graph-node").count() == 3 and is_on_one_screen(page)
        assert "▣ <b>层.0-79 ×80" in names(page, "node-name-")
        page.locator(".node-item", has_text="Show Graph").click()
        page.wait_for_selector("body.default #node-name-Relu_6")
        assert page.locator(".graph-node").count() == 8 and is_on_one_screen(page)
        assert names(page, "input-name-") == ["x"]  # the weights and the shared table have no lines
        assert "0.up 16×32" in page.text_content("#node-name-MatMul_5")
        assert "x2 = GatherV2_1 4×16" in page.text_content("#node-name-Mul_2")


@pytest.mark.slow
def test_a_proof_labels_the_edges_and_its_refuted_node_is_red(browser):
    for rank in range(2):
        saved(f"rank{rank}.air", 3, rank=rank, size=2, unsummed=[2])
    with drawn(browser, "rank1.air", "--prove", saved("one.air", 3), "--scope", "layers.0") as page:
        assert {"4×16 · whole", "4×32 · 32-63 of 64 on axis 1", "4×16 · partial sum"} == set(labels(page))
    with drawn(browser, ".", "--prove", "one.air") as page:
        [culprit] = page.locator("[id^='node-name-✗']").all()
        expect(culprit.locator(".node-item path")).to_have_css("fill", "rgb(221, 17, 17)")
        assert "missing reduction" in properties(page, culprit.get_attribute("id").removeprefix("node-name-"))


def test_flat_serves_every_node_and_a_graph_with_no_pattern_is_cut_into_parts():
    with viewing(saved("g.air"), "--flat") as (_, address, _):
        model = onnx.load_from_string(DIRECT.open(f"{address}/data/graph.onnx", timeout=30).read())
    assert [node.op_type for node in model.graph.node].count("Relu") == 30
    builder, choice = GraphBuilder(), random.Random(0).choice
    x = builder.create_input(0, data_type=DataType.DT_FLOAT, shape=[4])
    for _ in range(300):
        x = choice([op.Relu, op.Neg, op.Exp, op.Tanh, op.Abs, op.Sigmoid, op.Sin, op.Cos])(x)
    boxes = onnx.load_from_string(folded_drawing(builder.build_and_reset([x])._graph)).graph.node
    pages = [box.attribute[-1].g for box in boxes]
    assert len(pages) == 10 and sum(len(page.node) for page in pages) == 300


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [("g.air g.air", "need --prove"), ("g.air --flat --scope a", "leave it out"), ("--prove g.air", "their folder")],
)
def test_options_that_do_not_go_together(arguments, advice):
    saved("g.air", 1)
    assert advice in invoke("view", *arguments.split(), status=2)


def test_netron_alone_opens_our_ge_onnx_dump_with_no_dangling_output(browser, chinese):
    host, port = netron.serve(str(chinese.dump_to_file(DumpFormat.kOnnx)), address=("127.0.0.1", 0))
    try:
        with page_at(browser, f"http://{host}:{port}", is_ours=False) as page:
            assert labels(page) == ["?×4"] * 3  # to the all-reduce, to NetOutput and to the output's box
            assert "输入" in names(page, "node-name-")
            assert "通信组" in properties(page, "HcomAllReduce_0")
    finally:
        netron.stop((host, port))


def test_over_ssh_it_serves_the_newest_dump_alone_and_prints_the_tunnel():
    newest, older = (ge_graphs.add().dump_to_file(DumpFormat.kOnnx) for _ in range(2))
    os.utime(older, (0, 0))
    with viewing(SSH_CONNECTION="192.0.2.1 50000 192.0.2.2 2222", USER="me") as (line, address, process):
        port = address.rpartition(":")[2]
        assert newest.name in line
        process.stdout.readline()
        assert process.stdout.readline().strip() == f"ssh -N -L {port}:127.0.0.1:{port} -p 2222 me@192.0.2.2"
        assert DIRECT.open(address, timeout=30).headers["Content-Security-Policy"].startswith("default-src 'self' ")
        assert b"Add_0" in DIRECT.open(f"{address}/data/graph.onnx", timeout=30).read()
        with pytest.raises(urllib.error.HTTPError, match="404"):
            DIRECT.open(f"{address}/data/{older.name}", timeout=30)
        assert "--port" in cli("view", "--no-browser", "--port", port, status=1).stderr
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
