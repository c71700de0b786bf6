import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ge_builder.error import OperatorError
from ge_builder.es import all as ge
from tests.support.graphs import compute, graph_of
from tests.support.operators import FLOATS, INTEGERS, case, rows

T = torch.from_numpy
REALS = (*FLOATS, np.float64)
F32 = (np.float32,)


def spread(rng, dtype):
    return np.concatenate([rng.standard_normal(40) * 3, [0, 30, -30, 1e4, -1e4, np.inf, np.nan]]).astype(dtype)


def unary(op, oracle, over=REALS, **attrs):
    return [
        *case(op, [spread], lambda x: oracle(T(x)), over=over, **attrs),
        *(row for shape in ((), (0, 3)) for row in case(op, [shape], lambda x: oracle(T(x)), over=F32, **attrs)),
    ]


def swiglu(x, dim):
    a, b = T(x).chunk(2, dim)
    return F.silu(a) * b


test_rows = rows(
    unary(ge.Relu, F.relu),
    case(ge.Relu, [(3, 9)], lambda x: x * (x > 0), over=(*INTEGERS, np.uint16)),
    unary(ge.Sigmoid, torch.sigmoid),
    unary(ge.Tanh, torch.tanh),
    case(ge.Sigmoid, [(5,)], lambda x: torch.sigmoid(T(x)), over=(np.complex64,)),
    case(ge.Tanh, [(5,)], lambda x: torch.tanh(T(x)), over=(np.complex128,)),
    unary(ge.Gelu, lambda x: F.gelu(x, approximate="tanh")),
    unary(ge.GeluV2, lambda x: x * torch.special.ndtr(x)),
    unary(ge.GeluV2, lambda x: F.gelu(x, approximate="tanh"), approximate="tanh"),
    unary(ge.FastGelu, lambda x: x * torch.sigmoid(1.702 * x)),
    unary(ge.Swish, F.silu),
    unary(ge.Swish, lambda x: x * torch.sigmoid(0.5 * x), scale=0.5),
    case(ge.SwiGlu, [(3, 4, 10)], lambda x: swiglu(x, -1)),
    case(ge.SwiGlu, [(3, 4, 10)], lambda x: swiglu(x, 1), dim=1),
    case(ge.SwiGlu, [(0, 4)], lambda x: swiglu(x, -1), over=F32),
    case(ge.SoftmaxV2, [(3, 4, 50)], lambda x: F.softmax(T(x), -1), over=REALS),
    case(ge.SoftmaxV2, [(3, 4, 5)], lambda x: F.softmax(T(x), 0), axes=[0]),
    case(ge.SoftmaxV2, [(3, 4, 5)], lambda x: np.exp(x) / np.exp(x).sum((0, 2), keepdims=True), axes=[0, -1]),
    case(ge.SoftmaxV2, [(3, 9)], lambda x: F.softmax(T(x), -1), half_to_float=True),
    case(ge.LogSoftmaxV2, [(3, 4, 50)], lambda x: F.log_softmax(T(x), -1), over=REALS),
    case(ge.LogSoftmaxV2, [(3, 4, 5)], lambda x: T(x) - torch.logsumexp(T(x), (1, 2), True), axes=[1, 2]),
    *(
        case(op, [x], lambda x, oracle=oracle: oracle(T(x), -1), over=F32)
        for op, oracle in ((ge.SoftmaxV2, F.softmax), (ge.LogSoftmaxV2, F.log_softmax))
        for x in ((), (2, 0), np.array([[1e4, 1e4, -np.inf], [0, np.nan, 1]], np.float32))
    ),
)


def test_sigmoid_keeps_the_digits_of_small_results():
    x = np.linspace(-80, -10, 50, dtype=np.float32)
    np.testing.assert_allclose(compute(ge.Sigmoid, x)[0], torch.sigmoid(T(x).double()), rtol=1e-5)


def test_half_to_float_gives_float32():
    assert compute(lambda x: ge.SoftmaxV2(x, half_to_float=True), np.ones(3, np.float16))[0].dtype == np.float32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (ge.SwiGlu, "size 3 is odd"),
        (lambda x: ge.SwiGlu(x, dim=2), "dim 2 is out of range"),
        (lambda x: ge.GeluV2(x, approximate="erf"), "'none', 'tanh'"),
        (lambda x: ge.SoftmaxV2(x, axes=[1, -1]), "twice"),
        (lambda x: ge.LogSoftmaxV2(x, axes=[]), "axes is empty"),
    ],
)
def test_mistakes_raise_at_the_call(call, message):
    with pytest.raises(OperatorError, match=message):
        graph_of(call, np.zeros((2, 3), np.float32))
