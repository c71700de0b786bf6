import importlib
import sys
from pathlib import Path

import pytest

from ge_builder.codegen.headers import read_headers
from ge_builder.codegen.package import package_files, write_package
from ge_builder.ops.compute import foreign


@pytest.fixture
def generate(tmp_path, monkeypatch):
    """Generate and import the package of a header's text."""

    def generate(text):
        Path("ops.h").write_text(text, encoding="utf-8")
        catalogue = read_headers([Path("ops.h")])
        assert catalogue.errors == []
        write_package(tmp_path / "generated", package_files(catalogue.declarations))
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("generated")

    yield generate
    foreign.user_kernels.clear()
    foreign.prototype_sources.clear()
    for name in [name for name in sys.modules if name.partition(".")[0] == "generated"]:
        del sys.modules[name]
