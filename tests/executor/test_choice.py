"""Which back end a machine gets."""

import sys
from pathlib import Path

import pytest

from ge_builder.error import BackendError
from ge_builder.executor import choice
from ge_builder.ge_global import GeApi
from tests.support.boards import CANN, machine_with


@pytest.fixture
def machine(monkeypatch):
    def make(*chips, cann=False, variable=""):
        monkeypatch.setenv("PATH", machine_with(*chips))
        monkeypatch.setenv("GE_BUILDER_BACKEND", variable)
        if cann:
            monkeypatch.syspath_prepend(CANN)

    choice.chips.cache_clear()
    yield make
    choice.chips.cache_clear()


@pytest.mark.parametrize(
    ("chips", "cann", "variable", "expected"),
    [
        ([], False, "", "cpu"),
        ([], True, "", "cpu"),
        ([], True, "ascend", "ascend"),
        (["d802", "d802"], True, "", "ascend"),
        (["d802"], True, "cpu", "cpu"),
        (["d806"], False, " CPU ", "cpu"),
    ],
)
def test_the_choice(machine, chips, cann, variable, expected):
    machine(*chips, cann=cann, variable=variable)
    assert choice.choose_backend() == expected


@pytest.mark.parametrize(
    ("chips", "cann", "variable", "message"),
    [
        (["d802"], False, "", r"has an Ascend A2 .*set_env\.sh.*GE_BUILDER_BACKEND=cpu"),
        ([], False, "ascend", r"was asked for.*set_env\.sh"),
        (["d806"], True, "", r"Ascend A5 \(d806\), and only the A2"),
        (["d802", "d500"], True, "", "Ascend 310P"),
        ([], False, "npu", "GE_BUILDER_BACKEND is 'npu'"),
    ],
)
def test_nothing_falls_back_to_the_cpu_unasked(machine, chips, cann, variable, message):
    machine(*chips, cann=cann, variable=variable)
    with pytest.raises(BackendError, match=message):
        GeApi.ge_initialize({"ge.exec.deviceId": "0"})


def test_a_folder_that_is_merely_called_ge_is_not_cann(machine, monkeypatch):
    machine("d802")
    Path("ge").mkdir()
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(BackendError, match="can't be found"):
        choice.choose_backend()


def test_a_cann_whose_libraries_are_missing_gets_the_hint(machine, monkeypatch):
    machine("d802")
    Path("ge").mkdir()
    Path("ge/ge_global.py").touch()
    Path("ge/__init__.py").write_text("raise OSError('libge_runner.so: cannot open shared object file')")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(BackendError, match=r"libge_runner\.so.*set_env\.sh"):
        GeApi.ge_initialize({"ge.exec.deviceId": "0"})
    assert "ge" not in sys.modules
