import importlib
import os

import pytest


@pytest.fixture
def adaptor(monkeypatch):
    """`ge_builder.lightning`, imported only by the tests that need it, in a process that is no rank of any job."""
    module = importlib.import_module("ge_builder.lightning")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    for package in ("lightning.fabric", "lightning_fabric"):  # looking for MPI would start it, where it is installed
        monkeypatch.setattr(f"{package}.plugins.environments.MPIEnvironment.detect", staticmethod(lambda: False))
    return module


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def package(request, adaptor):
    return importlib.import_module(request.param)
