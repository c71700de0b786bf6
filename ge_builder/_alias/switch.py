"""`install_as_ge`."""

from __future__ import annotations

import sys

from ge_builder import _alias
from ge_builder.error import BackendError
from ge_builder.executor.choice import CPU, choose_backend


def install_as_ge() -> bool:
    """Make `import ge...` give ge_builder's modules, in this process and in those it starts, and return True.

    With the `ascend` back end `ge` stays CANN's own, and the result is False.
    """
    if choose_backend() != CPU:
        _alias.step_aside()
        return False
    if (loaded := sys.modules.get("ge")) is not None and not _alias.is_alias(loaded):
        raise BackendError(f"another `ge` is already imported ({loaded!r}); call install_as_ge() before `import ge`")
    _alias.install()
    return True
