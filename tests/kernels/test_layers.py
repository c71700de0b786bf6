"""The compiled kernels between the products, against NumPy in float64."""

import numpy as np
import pytest

from ge_builder.error import OutOfRangeError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as ge
from ge_builder.graph import DataType
from tests.kernels.rounding import BF16, F16, F32, assert_rounded_once, wide
from tests.support.graphs import compute

pytestmark = pytest.mark.filterwarnings("ignore::ge_builder.error.PortabilityWarning")
DTYPES = [F16, pytest.param(BF16, marks=pytest.mark.slow), pytest.param(F32, marks=pytest.mark.slow)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_norms_rotary_and_swiglu(on_kernels, normal, dtype):
    def layers(added, gamma, cos, sin, x):
        norms = *ge.AddRmsNorm(x, added, gamma, epsilon=0.01), ge.GemmaRmsNorm(x, gamma, epsilon=0.01).y
        return *norms, ge.RotaryMul(x, cos, sin), ge.SwiGlu(x), ge.SwiGlu(x, dim=1)

    arrays = [normal(dtype, *shape) for shape in [(3, 2, 5, 38), (38,), (3, 1, 5, 38), (5, 38), (3, 2, 5, 38)]]
    y, rstd, summed, *others = on_kernels(layers, *arrays)
    added, gamma, cos, sin, x = map(wide, arrays)
    factor = (np.mean((x + added) ** 2, -1, keepdims=True) + 0.01) ** -0.5
    assert_rounded_once(rstd, factor, F32)
    expected = [(x + added) * factor * gamma, x + added]
    expected += [x * (np.mean(x**2, -1, keepdims=True) + 0.01) ** -0.5 * (1 + gamma)]
    expected += [x * cos + np.concatenate([-x[..., 19:], x[..., :19]], -1) * sin]
    expected += [a / (1 + np.exp(-a)) * b for a, b in (np.split(x, 2, axis) for axis in (-1, 1))]
    for found, exact in zip([y, summed, *others], expected, strict=True):
        assert_rounded_once(found, exact, dtype)


def test_every_half_precision_number_is_widened_and_every_tie_is_rounded_as_in_numpy(on_kernels):
    for dtype, ge_dtype in ((F16, DataType.DT_FLOAT16), (BF16, DataType.DT_BF16)):
        halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
        (widened,) = on_kernels(lambda x: ge.Cast(x, dst_type=DataType.DT_FLOAT), halves)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(widened, halves.astype(F32))
            ties = ((wide(halves[1:]) + wide(halves[:-1])) / 2).astype(F32)
            x = np.concatenate(
                [ties, np.nextafter(ties, F32(0)), np.nextafter(ties, F32(np.inf)), F32([65520, 3.4e38])]
            )
            (rounded,) = on_kernels(lambda x, to=ge_dtype: ge.Cast(x, dst_type=to), x)
            np.testing.assert_array_equal(wide(rounded), wide(x.astype(dtype)))


def test_exponentials_over_their_whole_range(on_kernels):
    x = np.concatenate([np.linspace(-110, 100, 4001), [np.inf, -np.inf, np.nan, 88.72, 88.73]]).astype(F32)
    powers, sigmoids = on_kernels(lambda x: (ge.Exp(x), ge.Sigmoid(x)), x)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(powers, np.exp(wide(x)).astype(F32), rtol=3e-7, atol=2e-38)
    np.testing.assert_allclose(sigmoids, 1 / (1 + np.exp(-wide(x))), rtol=4e-7, atol=2e-38)


@pytest.mark.parametrize("shape", [(3, 4, 11), (11,), (3, 1, 1), (4, 1), (3, 1, 11), ()])
def test_elementwise_operators_broadcast_and_round_each_result(on_kernels, normal, shape):
    a, b = normal(F16, *shape), normal(F16, 3, 4, 11)
    (y,) = on_kernels(lambda a, b: ge.Relu((a - b) * b), np.asarray(a), b)
    np.testing.assert_array_equal(y, np.maximum((a - b) * b, 0))


def test_elements_are_moved_as_the_operators_say(elsewhere, normal):
    def moves(x, y):
        a, b = ge.SplitV(ge.Transpose(x, [1, 0, 2]), [1, 3], 0, 2)
        return ge.Reshape(a, [-1]), ge.ConcatV2([b, y, b], 1), x[1:, :3], ge.Tile(y, [1, 2, 2])

    x, y = normal(BF16, 2, 4, 6), normal(BF16, 3, 5, 6)
    a, b = np.split(x.swapaxes(0, 1), [1])
    expected = a.ravel(), np.concatenate([b, y, b], 1), x[1:, :3], np.tile(y, [1, 2, 2])
    for found, wanted in zip(compute(moves, x, y), expected, strict=True):
        np.testing.assert_array_equal(wide(found), wide(wanted))
    assert not elsewhere


def attended(query, key, value, lengths, before, after):
    """In BNSD, with the last query beside the last valid key."""
    outs = []
    for q, k, v, length in zip(wide(query), wide(key), wide(value), lengths, strict=True):
        k, v = (x[:, :length].repeat(len(q) // len(x), 0) for x in (k, v))
        ahead = np.arange(length) - np.arange(length - q.shape[1], length)[:, None]
        weights = np.where((-before <= ahead) & (ahead <= after), np.exp(q @ k.swapaxes(1, 2) * 0.3), 0)
        outs.append(weights @ v / weights.sum(-1, keepdims=True))
    return np.stack(outs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("queries", "layout", "before"), [(1, "BNSD", 99), (5, "BSH", 3), (37, "BSND", 99), (23, "BNSD", 9)]
)
def test_attention_reads_only_the_valid_keys_in_its_band(on_kernels, normal, dtype, queries, layout, before):
    def laid_out(x):
        x = x if layout == "BNSD" else np.ascontiguousarray(x.swapaxes(1, 2))
        return x.reshape(*x.shape[:2], -1) if layout == "BSH" else x

    def attention(key, value, lengths, mask, query):
        heads = {"num_heads": 6, "num_key_value_heads": 2, "input_layout": layout, "scale_value": 0.3}
        band = {"atten_mask": mask, "sparse_mode": 4, "pre_tokens": before, "next_tokens": 0}
        return ge.PromptFlashAttention(query, key, value, actual_seq_lengths_kv=lengths, **heads, **band)

    query, key, value = normal(dtype, 2, 6, queries, 24), normal(dtype, 2, 2, 70, 24), normal(dtype, 2, 2, 70, 16)
    lengths, mask = np.array([41, 70]), np.triu(np.ones((2048, 2048), bool), 1)
    key[0, :, 41:] = value[0, :, 41:] = np.nan
    (out,) = on_kernels(attention, laid_out(key), laid_out(value), lengths, mask, laid_out(query))
    assert_rounded_once(out, laid_out(attended(query, key, value, lengths, before, 0)), dtype)


def test_a_bad_position_or_length_is_worded_by_its_operator_and_the_graph_runs_on(elsewhere, session, normal):
    builder = GraphBuilder()
    new = builder.create_input(0, data_type=DataType.DT_FLOAT16, shape=[2, 2, 1, 16])
    at, lengths = (builder.create_input(k, data_type=DataType.DT_INT64, shape=[2]) for k in (1, 2))
    cache = builder.create_variable(0, "cache", value=np.zeros((2, 2, 4, 16), F16))
    cache = ge.Scatter(cache, at, new, reduce="update", axis=-2)
    heads = {"num_heads": 2, "num_key_value_heads": 2, "input_layout": "BNSD", "scale_value": 0.3}
    out = ge.IncreFlashAttention(new, [cache], [cache], actual_seq_lengths=lengths, **heads)
    session.add_graph(0, builder.build_and_reset([-out]))
    x, expected = normal(F16, 2, 2, 1, 16), np.zeros((2, 2, 4, 16), F16)
    expected[0, :, 1], expected[1, :, 3] = x[0, :, 0], x[1, :, 0]

    def step(positions, counts):
        return session.run_graph(0, [x, np.array(positions), np.array(counts)])[0].numpy()

    assert_rounded_once(step([1, 3], [2, 4]), -attended(x, expected, expected, [2, 4], 9, 9), F16)
    assert not elsewhere
    for positions in ([0, 4], [0, -1]):
        with pytest.raises(OutOfRangeError, match=f"Scatter.*position {positions[1]}"):
            step(positions, [1, 1])
    for counts in ([1, 5], [-1, 1]):
        with pytest.raises(OutOfRangeError, match="actual_seq_lengths"):
            step([1, 3], counts)
    np.testing.assert_array_equal(session.get_variable("cache"), expected)
    without_keys = step([1, 3], [0, 4])
    assert not without_keys[0].any()
    assert_rounded_once(without_keys[1:], -attended(x[1:], expected[1:], expected[1:], [4], 9, 9), F16)
