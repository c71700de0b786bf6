"""`GeApi`."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ge_builder.compiler.user_passes import PASS_PATH
from ge_builder.error import ArgumentTypeError
from ge_builder.executor import backend
from ge_builder.graph._arguments import ApiCall, expect_options

__all__ = ["GeApi"]


class GeApi:
    """Both methods return 0, as GE's do, and raise `GeError` on a failure."""

    @classmethod
    def ge_initialize(cls, config: Mapping[str, str]) -> int:
        """Start this process as a device, and with `ge.exec.rankTableFile` and `ge.exec.rankId` as a rank of a job."""
        options = expect_options("config", config)
        if not options:
            raise ArgumentTypeError('config must not be empty; for one device, pass {"ge.exec.deviceId": "0"}')
        with ApiCall("GEInitialize"):
            if os.environ.get(PASS_PATH):
                from ge_builder.passes.bootstrap import load_pass_plugins

                load_pass_plugins()
            backend.initialize(options)
        return 0

    @classmethod
    def ge_finalize(cls) -> int:
        """Leave the job. The sessions that were in use end with it."""
        with ApiCall("GEFinalize"):
            backend.finalize()
        return 0
