"""The name `ge`."""

import importlib
import os
import sys
from pathlib import Path

import pytest

from tests.support.boards import CANN, WITH_CANN
from tests.support.environment import ROOT
from tests.support.processes import cli, execute, script

DEVICE_ONLY = ["custom_op", "offline_compile", "onnx_plugin", "runtime", "pyatc"]
CHILDREN = """
    import multiprocessing, subprocess, sys

    def home():
        from ge.error import GeError
        return GeError.__module__

    if __name__ == "__main__":
        {}
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(home), flush=True)
        subprocess.run([sys.executable, "-c", "import ge.error; print(ge.error.__name__)"], cwd="/")
        print(home())
"""


def test_ges_modules_are_our_own_objects():
    program = script(f"""
        import importlib, pickle, ge
        assert [name for name in vars(ge) if not name.startswith("__")] == []
        for name in '''
            es es.graph_builder es.tensor_holder es.tensor_like es.all es.math es.nn graph graph.graph graph.node
            graph.operator graph.tensor graph.tensor_desc graph.types session session.session ge_global ge_global.geapi
            error utils utils.ge_utils allocator allocator.allocator offline_compile
        '''.split():
            module = importlib.import_module("ge." + name)
            assert module is importlib.import_module("ge_builder." + name) is eval("ge." + name)
            assert module.__name__ == module.__spec__.name == "ge_builder." + name
        from ge.es.all import *
        assert pickle.loads(pickle.dumps(DataType.DT_BF16)) is ge.graph.types.DataType.DT_BF16

        def failure(statement):
            try:
                exec(statement)
            except ImportError as error:
                return str(error)

        for name in set({DEVICE_ONLY}) - {{"offline_compile"}}:
            for statement in ("import ge.%s", "from ge import %s", "from ge.%s.inner import x"):
                assert f"ge.{{name}} (" in failure(statement % name) and "needs CANN" in failure(statement % name)
        assert failure("import ge.es.absent") == "No module named 'ge.es.absent'"
        assert failure("import ge.compiler") == "No module named 'ge.compiler'"
        print("checked")
    """)
    assert cli("run", program, PYTHONPATH=WITH_CANN).stdout == "checked\n"


@pytest.mark.parametrize("name", DEVICE_ONLY)
def test_a_device_only_module_is_refused_under_our_name_too(name):
    with pytest.raises(ImportError, match=f"ge_builder.{name} .* needs CANN and an NPU device"):
        importlib.import_module(f"ge_builder.{name}")


def test_children_get_it_and_sitecustomize_still_runs():
    Path("site").mkdir()
    script("import os\nopen(os.environ['MARKS'], 'a').write(os.environ.get('RANK', ''))", "site/sitecustomize.py")
    path = os.pathsep.join([str(ROOT), os.path.abspath("site")])
    done = cli("run", script(CHILDREN.format("pass")), PYTHONPATH=path, MARKS=os.path.abspath("marks"))
    assert done.stdout.split() == ["ge_builder.error"] * 3
    assert Path("marks").read_text().startswith("000")


def test_install_as_ge_reaches_children():
    program = script(
        CHILDREN.format("import ge_builder; assert ge_builder.install_as_ge() and ge_builder.install_as_ge()")
    )
    assert execute(sys.executable, program, PYTHONPATH=WITH_CANN).stdout.split() == ["ge_builder.error"] * 3


def test_there_is_no_ge_unless_it_is_asked_for():
    assert "No module named 'ge'" in execute(sys.executable, "-c", "import ge_builder, ge", status=1).stderr


@pytest.mark.parametrize(
    ("options", "preamble"),
    [
        (["--backend", "ascend"], "import ge_builder; assert not ge_builder.install_as_ge()"),
        (["--backend", "cpu"], "import os; os.environ['GE_BUILDER_BACKEND'] = 'ascend'"),
    ],
)
def test_with_the_ascend_back_end_ge_stays_canns(options, preamble):
    program = script(f"{preamble}\nimport ge.error\nprint(ge.error.__file__)")
    assert cli("run", *options, program, PYTHONPATH=WITH_CANN).stdout == f"{CANN}/ge/error.py\n"


def test_a_ge_that_is_already_imported_is_not_replaced():
    done = execute(
        sys.executable, "-c", "import ge, ge_builder; ge_builder.install_as_ge()", status=1, PYTHONPATH=WITH_CANN
    )
    assert "another `ge` is already imported" in done.stderr
