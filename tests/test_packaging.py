"""The package works from outside the checkout, however it is installed."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support.environment import ROOT, require
from tests.support.processes import execute


def wheel():
    execute(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", ROOT)
    (built,) = Path("dist").glob("*-py3-none-any.whl")
    return built


def git_url():
    require(shutil.which("git") and (ROOT / ".git").exists(), "this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_the_sample(source):
    site = Path("site").resolve()
    execute(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source())
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "ge_builder"}  # never a top-level `ge`
    assert (site / "ge_builder/py.typed").exists()
    found = execute(sys.executable, "-c", "import ge_builder; print(ge_builder.__file__)", PYTHONPATH=site).stdout
    assert found.startswith(str(site))
    sample = shutil.copy(ROOT / "samples/hcom_tp/make_pfa_hcom_graph.py", ".")
    assert "rank 1 of 2" in execute(site / "bin/ge-builder", "run", "-n", 2, sample, PYTHONPATH=site).stdout
