"""What tests need from outside the checkout. Where it is missing they skip, except in CI, where they fail."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"


def require(available, reason):
    if not available:
        if os.environ.get("CI") == "true":
            pytest.fail(f"nothing may skip in CI: {reason}")
        pytest.skip(reason)


def shared(relative):
    """A file or folder of the `shared` folder beside the checkout. Call it inside a test or a fixture."""
    path = SHARED / relative
    require(path.exists(), f"{path} is absent")
    return path
