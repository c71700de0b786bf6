"""Stands on PYTHONPATH under `ge-builder run`, and gives its place to the older adaptor's package or to our classes."""

import importlib
import importlib.util
import os
import sys

if importlib.util.find_spec("ge_builder") is None:  # the launcher was run from a checkout that is not installed
    sys.path.append(os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))

importlib.import_module("ge_builder._alias.older_adaptor").replace_placeholder()
