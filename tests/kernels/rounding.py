import ml_dtypes
import numpy as np

F32, F16, BF16 = np.float32, np.float16, ml_dtypes.bfloat16


def wide(x):
    return np.asarray(x).astype(np.float64)


def assert_rounded_once(found, exact, dtype):
    """`found` is within half a unit in its last place of `exact`, apart from the noise of float32 sums."""
    assert (found.dtype, found.shape) == (dtype, exact.shape)
    noise = 2e-6 * np.abs(exact).max()
    np.testing.assert_allclose(wide(found), exact, rtol=float(ml_dtypes.finfo(dtype).eps) / 2, atol=noise)
