import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

import ge_builder
from benchmarks._decoders import SMALL, decoder
from ge_builder.cli import _group
from ge_builder.es import all as ge
from tests.support.environment import shared
from tests.support.paper_graphs import variable, weightless


def run(*arguments, status=0):
    result = CliRunner().invoke(_group, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture
def graphs():
    built = {"decode": 1, "prefill": "tokens"}
    built = {name: [decoder(SMALL, k, 2, tokens=tokens, name=name) for k in range(2)] for name, tokens in built.items()}
    for name, ranks in built.items():
        for rank, graph in enumerate(ranks):
            Path(f"out/rank{rank}").mkdir(parents=True, exist_ok=True)
            graph.save_to_air(f"out/rank{rank}/{name}.air")
    return built


def test_files_give_the_estimate_of_their_graphs(graphs):
    printed = run("estimate", "out", "--size", "tokens=64", "--context", 100, "--servers", 2, "--json").stdout
    expected = ge_builder.estimate(graphs, sizes={"tokens": 64}, context=100, servers=2)
    assert json.loads(printed) == json.loads(json.dumps(expected.to_dict()))
    assert "--size 'tokens=128'" in run("estimate", "out", status=1).stderr
    assert "neither NAME=N" in run("estimate", "out", "--size", "64", status=2).stderr
    one = run("estimate", "out/rank0/decode.air", "-n", 2).stdout
    assert one.startswith("2 x 910B3: fits") and "layers.0-1.attn" in one


def test_trace_and_plot_are_written_also_when_it_does_not_fit(graphs):
    Path("tiny.toml").write_text('like = "910B3"\nmemory_gib = 3.5')
    options = "--size", "ids=1,64", "--board", "tiny.toml", "--trace", "a/trace.json", "--plot", "a/plot.svg"
    assert run("estimate", "out", *options, status=1).stdout.startswith("2 x tiny: does not fit")
    kinds = {event.get("cat") for event in json.loads(Path("a/trace.json").read_text())["traceEvents"]}
    assert {"compute", "transfer"} <= kinds
    assert {"weights", "HCCL", "usable", "layers.0-1.mlp"} <= set(ElementTree.parse("a/plot.svg").getroot().itertext())
    assert "must end in .png" in run("estimate", "out", "--plot", "plot.gif", status=1).stderr


def test_the_boards_are_listed_with_their_sources():
    assert "Ascend910B3.ini" in run("estimate", "--boards").stdout


def test_ges_own_files():
    folder = shared("fixtures/ge/hcom_tp")
    air, text = (
        json.loads(run("estimate", folder / name, "-n", 2, "--json").stdout)
        for name in ("hcom_tp.air", "ge_proto_00000000_graph_0_hcom_tp.txt")
    )
    assert air["ranks"][0]["matmul_flops"] > text["ranks"][0]["matmul_flops"] > 0
    assert air["ranks"][0]["sent_bytes"]["HCCS"] == 256 << 10 and not air["not_counted"]
    assert text["not_counted"][0]["operator"] == "Reshape"  # the dump leaves out its constant


def test_an_unknown_operator_is_listed():
    from ge_builder.graph import DumpFormat

    path = Path(weightless(lambda x: ge.Relu(ge.Exp(x)), [8]).dump_to_file(DumpFormat.kTxt, "g"))
    path.write_text(path.read_text().replace('type: "Exp"', 'type: "Mystery"'))
    printed = run("estimate", path).stdout
    assert "fits, as far as it was counted" in printed and "not counted: Mystery, since it is not built in" in printed


def test_names_stay_text():
    name = "<img src=x onerror=alert(1)> $a^$ \x1b[2J"

    def scoped(x):
        with ge_builder.name_scope(name):
            return ge.Exp(x)

    found = ge_builder.estimate(weightless(scoped, [8], name=name), {"like": "910B3", "name": name})
    found.save_plot("plot.svg")
    for page in (ElementTree.fromstring(found._repr_html_()), ElementTree.parse("plot.svg").getroot()):
        assert "".join(page.itertext()).count(r"<img src=x onerror=alert(1)> $a^$ \x1b[2J") == 3
    assert "\x1b" not in str(found)


def test_partition_prints_the_estimate_of_the_files_that_it_writes():
    decoder(SMALL._replace(layers=1), batch=2).save_to_air("model.air")
    printed = run("partition", "model.air", "-n", 4, "--data", 2, "--board", "910B4", "-o", "out").stdout
    assert "4 x 910B4: fits" in printed and run("estimate", "out", "--board", "910B4").stdout in printed
    assert "need --board" in run("partition", "model.air", "-n", 2, "--context", 8, status=2).stderr
    assert "no board '910X'" in run("partition", "model.air", "-n", 2, "--board", "910X", status=1).stderr


def test_search_ranks_the_mixes_that_fit_and_explains_the_others():
    def layers(x):
        for index in range(4):  # of 32 GiB each
            x = ge.Relu(x @ variable(x, f"up{index}", 16384, 1 << 19)) @ variable(x, f"down{index}", 1 << 19, 16384)
        return x

    weightless(layers, [4, 16384]).save_to_air("model.air")
    lines = run("partition", "model.air", "-n", 4, "--search").stdout.splitlines()
    assert lines[0].startswith("3 of 6 mixes fit")
    assert [line.split("  ")[1] for line in lines[2:5]] == ["tensor 4", "tensor 2 x pipeline 2", "pipeline 4"]
    assert lines[-1] == "  data 4: a rank's weights alone are at least 128.00 GiB, of 60.63 GiB"
    assert "0 of 3 mixes fit" in run("partition", "model.air", "-n", 2, "--search", status=1).stdout
    assert "writes nothing" in run("partition", "model.air", "-n", 2, "--search", "-o", "out", status=2).stderr
