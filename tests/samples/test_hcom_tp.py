import re
import sys
from pathlib import Path

import onnx
import pytest

from tests.support.environment import ROOT
from tests.support.processes import cli, execute

SAMPLE = ROOT / "samples/hcom_tp/make_pfa_hcom_graph.py"


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_every_rank_matches_numpy_with_no_warning(ranks):
    table = ROOT / f"rank_table/a2/rank_table_{ranks}p.json"
    output = cli("run", "--rank-table", table, sys.executable, "-W", "error", SAMPLE).stdout
    errors = dict(re.findall(rf"rank (\d) of {ranks}: .* is (\S+)", output))
    assert sorted(map(int, errors)) == list(range(ranks))
    assert all(0 < float(error) < 1e-2 for error in errors.values())
    dumps = list(Path().glob("ge_onnx_*.pbtxt"))
    assert len(dumps) == ranks
    assert "ge:HcomAllReduce" in {node.op_type for node in onnx.load(dumps[0], format="textproto").graph.node}


def test_it_runs_under_plain_python():
    assert "rank 0 of 1" in execute(sys.executable, SAMPLE).stdout
