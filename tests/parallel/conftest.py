import numpy as np
import pytest


@pytest.fixture
def normal(rng):
    return lambda *shape: (rng.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float16).astype(np.float32)
