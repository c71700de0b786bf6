import shutil

from ge_builder.codegen import builtin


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
