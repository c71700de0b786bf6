"""`ge-builder view`, and what the real Netron draws in Chromium."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import netron
import pytest
from playwright.sync_api import sync_playwright

from ge_builder.es import GraphBuilder
from ge_builder.es import all as op
from ge_builder.graph import DataType, DumpFormat
from samples.hcom_tp import make_pfa_hcom_graph
from tests.support import ge_graphs
from tests.support.environment import require, shared
from tests.support.processes import cli, environment

FLAGS = "gpu quic background-networking component-update sync"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def viewing(*arguments, **variables):
    """The first line that the command prints, its address, and the rest of its output."""
    command = [sys.executable, "-m", "ge_builder", "view", "--no-browser", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, env=environment(**variables), stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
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
def drawn(browser, file):
    with viewing(file) as (_, address, _), page_at(browser, address) as page:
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
