"""Stands on PYTHONPATH under `ge-builder run`. It settles whose `ge` is meant, and gives its place to that one."""

import importlib
import importlib.util
import os
import sys

del sys.modules["ge"]
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
if importlib.util.find_spec("ge_builder") is None:  # the launcher was run from a checkout that is not installed
    sys.path.append(os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))

importlib.import_module("ge_builder").install_as_ge()
importlib.import_module("ge")
