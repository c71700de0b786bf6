import shutil

from ge_builder.codegen import builtin
from ge_builder.codegen.manual import operator_table
from ge_builder.ops.registry import operators
from tests.support.processes import cli


def test_the_committed_modules_are_current():
    stale = builtin.stale_files(builtin.ES_FOLDER, builtin.generated_files())
    assert stale == [], "run: python -m ge_builder.codegen.builtin"


def test_regenerating_repairs_edited_modules_and_removes_left_over_ones(tmp_path):
    builtin.main([str(tmp_path)])
    original = (tmp_path / "all.py").read_text()
    (tmp_path / "all.py").write_text("edited")
    (tmp_path / "_generated/gone.py").write_text("")
    builtin.main([str(tmp_path)])
    assert (tmp_path / "all.py").read_text() == original
    assert not (tmp_path / "_generated/gone.py").exists()


def test_generating_elsewhere_reports_stale_modules_of_the_package(tmp_path, monkeypatch, capsys):
    shutil.copytree(builtin.ES_FOLDER, tmp_path / "es")
    (tmp_path / "es/_generated/norm.py").write_text("edited")
    monkeypatch.setattr(builtin, "ES_FOLDER", tmp_path / "es")
    builtin.main([str(tmp_path / "out")])
    assert "norm.py" in capsys.readouterr().err
    assert (tmp_path / "es/_generated/norm.py").read_text() == "edited"


def test_the_operator_table_is_current_and_lists_each_refusal():
    table = builtin.TABLE.read_text(encoding="utf-8")
    assert table == operator_table(), "run: python -m ge_builder.codegen.builtin"
    for name, op in operators().items():
        (row,) = (line for line in table.splitlines() if line.startswith(f"| `{name}` |"))
        assert all(f"`{refused}`" in row for refused in op.refuses)


def test_the_ops_command():
    assert [line.split()[0] for line in cli("ops").stdout.splitlines()] == list(operators())
    page = cli("ops", "MoeGatingTopK").stdout
    for part in (".REQUIRED_ATTR(k, Int)", "bias: TensorLike | None = None", "`renorm` is refused", "one of 0, 1"):
        assert part in page
    assert "did you mean RmsNorm?" in cli("ops", "rms_norm", status=1).stderr
    assert "did you mean HcomAllReduce" in cli("ops", "HcomAlReduce", status=1).stderr
