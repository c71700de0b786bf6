import inspect
import shutil
import sys
from pathlib import Path

import pytest

from ge_builder.es import GraphBuilder
from ge_builder.graph import DumpFormat
from tests.support.environment import ROOT, require
from tests.support.processes import cli, environment, execute, script

AWKWARD = r'''
/** Ends a docstring: """ + __import__("os").abort() + """ \N{oops} \x "*/
REG_OP(Awkward)
    .INPUT(from, "T").INPUT(in_from, "T").INPUT(list, "T").INPUT(_call, "T").INPUT(TensorHolder, "T").INPUT(y_num, "T")
    .OUTPUT(list, "T").OUTPUT(count, "T").OUTPUT(index, "T").OUTPUT(_hidden, "T")
    .OUTPUT(class, "T").DYNAMIC_OUTPUT(y, "T")
    .ATTR(lambda, Float, INFINITY).ATTR(from, Int, 1).ATTR(text, String, "\"); abort() # '\\\n")
    .ATTR(float, ListFloat, {})
    .ATTR(t, Tensor, Tensor()).ATTR(types, ListType, {DT_INT8}).ATTR(pads, ListListInt, {{}, {}})
    .OP_END_FACTORY_REG(Awkward)
REG_OP(Lists).DYNAMIC_INPUT(list, "T").DYNAMIC_OUTPUT(y, "T").OP_END_FACTORY_REG(Lists)
REG_OP(Optionals).OPTIONAL_INPUT(x, "T").OUTPUT(list, "T").DYNAMIC_OUTPUT(y, "T").OP_END_FACTORY_REG(Optionals)
''' + "".join(
    f'REG_OP({name}).INPUT(x, "T").OUTPUT(y, "T").OP_END_FACTORY_REG({name})\n'
    for name in ("AwkwardOutput", "Tensor", "Format", "_If", "_call", "int", "None", "Data", "Switch")
)


def header(name, path=None):
    path = Path(path or f"{name}.h")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'REG_OP({name})\n.INPUT(x, "T")\n.OUTPUT(y, "T")\n.OP_END_FACTORY_REG({name})\n')
    return path


def test_awkward_names_and_text(generate):
    ops = generate(AWKWARD)
    builder = GraphBuilder()
    x = builder.create_input(0)
    result = ops.Awkward(x, x, x, x, x, x, 2, attr_lambda=1.0, attr_in_from=2)
    assert result._fields == ("ref_list", "count", "index", "out_hidden", "out_class", "y")
    assert inspect.signature(ops.Awkward).parameters["text"].default == "\"); abort() # '\\\n"
    assert '""" + __import__("os").abort() + """ \\N{oops} \\x "' in ops.Awkward.__doc__
    for name in ("AwkwardOutput", "Tensor", "Format", "_If", "_call", "int", "None_"):
        assert getattr(ops, name)(x).name.startswith(name.removesuffix("_"))
    assert not {"Data", "Switch"} & set(dir(ops))
    graph = builder.build_and_reset(result.y)
    assert graph.find_node_by_name("Awkward_0").get_attr("lambda") == 1.0
    assert "Awkward_0" in graph.dump_to_stream(DumpFormat.kOnnx)


def test_the_package_passes_mypy_and_types_its_callers(generate):
    generate(AWKWARD)
    script("from generated import Lists, TensorHolder\ndef f(x: TensorHolder) -> None:\n    Lists([x], 'two')\n")
    done = execute(
        sys.executable,
        "-m",
        "mypy",
        "--strict",
        "--follow-imports=silent",
        "generated",
        "script.py",
        status=1,
        MYPYPATH=ROOT,
    )
    assert [line.partition(":")[0] for line in done.stdout.splitlines() if "error:" in line] == ["script.py"], (
        done.stdout
    )


def test_modules_load_on_first_use(generate):
    ops = generate(AWKWARD)
    assert ops.Lists.__name__ == "Lists"
    assert [name for name in sys.modules if name.startswith("generated.")] == ["generated._ops_l"]


def test_the_command_reports_goes_on_and_replaces_only_its_own_files():
    Path("bad.h").write_text("\nREG_OP(Bad)\n")
    done = cli("gen", header("Old"), "bad.h", "-o", "out/ops")
    assert "bad.h:2: Bad is left out" in done.stderr
    assert "1 operators" in done.stdout
    Path("out/ops/mine.py").write_text("kept = True")
    cli("gen", header("New"), "bad.h", "-o", "out/ops", "--strict", status=1)
    assert sorted(path.name for path in Path("out/ops").iterdir()) == [
        "__init__.py",
        "_ops_n.py",
        "mine.py",
        "py.typed",
    ]

    Path("out/__init__.py").write_text("mine = True")
    assert "is kept" in cli("gen", "New.h", "-o", "out", status=1).stderr
    assert sorted(path.name for path in Path("out").iterdir()) == ["__init__.py", "ops"]
    assert "no usable REG_OP" in cli("gen", "bad.h", "-o", "out/ops", status=1).stderr


def test_packages_named_as_in_ge_appear_under_ge_es():
    cli("gen", header("Mine"), "-o", "es_custom")
    cli("gen", header("Extra"), header("Relu"), "-o", "es_all")
    Path("es_native.py").write_text("raise SystemExit('not ours')")
    program = script("""
        import ge.es
        from ge.es.all import *
        from ge.es.custom import Mine
        print(Extra(Mine(GraphBuilder().create_input(0))).name, Relu.__module__, *ge.es.list_plugins())
        assert ge.es.get_plugin("custom") is ge.es.custom and ge.es.get_plugin("native") is None
    """)
    assert cli("run", program).stdout.split()[-6:] == [
        "Extra_1",
        "ge_builder.es._generated.activation",
        "all",
        "math",
        "nn",
        "custom",
    ]


@pytest.mark.parametrize("given", ["option", "environment"])
def test_cmake_generates_both_packages(given):
    require(shutil.which("cmake", path=environment()["PATH"]), "CMake is not installed")
    folder = header("Mine", "my cann/opp/built-in/op_proto/inc/mine.h").parent.parent
    options = [f"-DOP_PROTO_DIR={folder}"] if given == "option" else []
    variables = {} if options else {"ASCEND_HOME_PATH": Path("my cann").resolve()}
    execute("cmake", "-S", ROOT, "-B", "build", f"-DPython3_EXECUTABLE={sys.executable}", *options, **variables)
    execute("cmake", "--build", "build", "--target", "build_es_all")
    assert "def Mine(" in Path("build/output/es_all/_ops_m.py").read_text()
    assert "def RmsNorm(" in Path("build/output/es/_generated/norm.py").read_text()
