"""Random calls of the basic operators: odd shapes, extreme values, and now and then an index or size that is wrong."""

import numpy as np

from ge_builder.graph import Tensor
from tests.support.operators import BF16, random

FLOATING = (np.float32, np.float32, np.float16, BF16, np.float64)
WHOLE = (np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.int64, np.uint64)
ANY = (*FLOATING, *WHOLE, np.bool_, np.complex64)
_EXTREMES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, 2.5, -1.5, 0.1, 1e-30, 65504, 2.0**31, -3e9, 1e19, 3e38]


class Draw:
    def __init__(self, rng):
        self.rng = rng
        self.dtype = self.pick(ANY)

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def int(self, low, high):
        return int(self.rng.integers(low, max(low, high) + 1))

    def flag(self, chance=0.5):
        return bool(self.rng.random() < chance)

    def slip(self):
        """Mostly 0; else what makes a valid number wrong."""
        return self.pick([-7, -1, 1, 7]) if self.flag(0.04) else 0

    def shape(self, least=0):
        return tuple(self.pick([0, *[1, 2, 3, 4] * 5, 19]) for _ in range(self.int(least, 3)))

    def narrower(self, shape):
        return tuple(1 if self.flag(0.3) else size for size in shape[self.int(0, len(shape)) if self.flag() else 0 :])

    def axis(self, rank):
        return self.int(-rank, rank - 1) + self.slip()

    def ints(self, values):
        return np.array(values, self.pick([np.int32, np.int64]))

    def indices(self, shape, size, negatives=False):
        values = self.rng.integers(-size if negatives else 0, max(size, 1), shape)
        return self.ints(values + self.slip())

    def tensor(self, shape=None, dtype=None, extreme=True):
        shape, dtype = self.shape() if shape is None else shape, dtype or self.dtype
        x = random(self.rng, shape, dtype)
        if x.dtype.kind == "b" or not extreme or self.flag(0.3):
            return x
        if x.dtype.kind in "iu":
            limits = np.iinfo(dtype)
            pool = np.array([limits.min, limits.max, limits.max - 1, limits.max // 2 + 2, limits.min + 1, 1], dtype)
        else:
            with np.errstate(all="ignore"):
                pool = np.array(_EXTREMES).astype(dtype)
        odd = self.rng.random(shape) < self.pick([0.2, 1])
        return np.where(odd, self.rng.choice(self.rng.choice(pool, self.int(1, 8)), shape), x).astype(dtype)

    def broadcasting(self, count):
        shape = self.shape()
        return [self.tensor(self.narrower(shape), self.pick(ANY) if self.flag(0.1) else None) for _ in range(count)]


CALLS = {}
"""By operator: a function of a `Draw` that gives the inputs and the attributes."""


def _calls(names):
    def register(function):
        CALLS.update(dict.fromkeys(names.split(), function))
        return function

    return register


@_calls("Add Sub Mul Div RealDiv FloorDiv FloorMod Pow Maximum Minimum LogicalAnd LogicalOr")
@_calls("Equal NotEqual Greater GreaterEqual Less LessEqual")
def _binary(draw):
    return draw.broadcasting(2), {}


@_calls("Neg Abs Sqrt Rsqrt Square Reciprocal Sin Cos Erf Floor LogicalNot ZerosLike OnesLike Shape")
def _unary(draw):
    return [draw.tensor()], {}


@_calls("Exp Log")
def _with_base(draw):
    return [draw.tensor()], {"base": 2.0, "scale": 0.5, "shift": 1.0} if draw.flag() else {}


@_calls("Round")
def _round(draw):
    return [draw.tensor()], {"decimals": draw.pick([0, 0, 1, -1, 3, 50])}


@_calls("Muls")
def _muls(draw):
    return [draw.tensor()], {"value": draw.pick([3.0, -0.3, 1e12])}


@_calls("Cast")
def _cast(draw):
    return [draw.tensor()], {"dst_type": Tensor.from_numpy(np.zeros(1, draw.pick(ANY))).data_type}


@_calls("ClipByValue")
def _clip(draw):
    return draw.broadcasting(3), {}


@_calls("BiasAdd")
def _bias(draw):
    x, first = draw.tensor(draw.shape(2)), draw.flag()
    bias = draw.tensor((1 if draw.slip() else x.shape[1 if first else -1],))
    return [x, bias], {"data_format": "NCHW" if first else "NHWC"}


@_calls("Select SelectV2 MaskedFill")
def _select(draw):
    x, mask, y = draw.broadcasting(3)
    return draw.pick([[mask.astype(bool), x, y], [x, mask.astype(bool), y]]), {}


@_calls("ReduceSum ReduceMean ReduceProd ReduceMax ReduceMin ReduceAll ReduceAny")
def _reduce(draw):
    x = draw.tensor()
    if x.dtype.kind not in "iub":  # with huge terms, the order of a sum decides its result
        x = np.where(np.isfinite(x) & (abs(x) > 99), 1, x).astype(x.dtype)
    return [x, draw.ints([draw.axis(x.ndim) for _ in range(draw.int(0, 2))])], {"keep_dims": draw.flag()}


@_calls("ArgMaxV2")
def _argmax(draw):
    x = draw.tensor()
    return [x, draw.ints(draw.axis(x.ndim))], {}


@_calls("Cumsum")
def _cumsum(draw):
    x = draw.tensor()
    return [x, draw.ints(draw.axis(x.ndim))], {"exclusive": draw.flag(), "reverse": draw.flag()}


@_calls("TopK TopKV2")
def _top_k(draw):
    x = draw.tensor()
    return [x, draw.ints(draw.int(0, 3) + draw.slip())], {"dim": draw.axis(x.ndim), "largest": draw.flag()}


@_calls("Reshape")
def _reshape(draw):
    x, axis = draw.tensor(), draw.pick([0, 0, 1])
    sizes = [draw.pick([size, size, size, -1, 0]) + draw.slip() for size in draw.rng.permutation(x.shape[axis:])]
    return [x, draw.ints(sizes)], {"axis": axis}


@_calls("Squeeze")
def _squeeze(draw):
    x = draw.tensor(draw.narrower(draw.shape()))
    return [x], {"axis": [draw.axis(x.ndim) for _ in range(draw.int(0, 1))]}


@_calls("Unsqueeze")
def _unsqueeze(draw):
    return [draw.tensor()], {"axes": [draw.axis(3) for _ in range(draw.int(0, 2))]}


@_calls("ExpandDims")
def _expand_dims(draw):
    return [draw.tensor(), draw.ints(draw.axis(2))], {}


@_calls("Transpose")
def _transpose(draw):
    x = draw.tensor()
    return [x, draw.ints(draw.rng.permutation(x.ndim) + draw.slip())], {}


@_calls("BroadcastTo")
def _broadcast_to(draw):
    shape = draw.shape()
    return [draw.tensor(draw.narrower(shape)), draw.ints([1 if draw.slip() else n + draw.slip() for n in shape])], {}


@_calls("Tile")
def _tile(draw):
    return [draw.tensor(), draw.ints([draw.int(0, 2) + draw.slip() for _ in range(draw.int(0, 3))])], {}


@_calls("Pad")
def _pad(draw):
    x = draw.tensor()
    return [x, draw.indices((x.ndim, 2), 3)], {}


@_calls("PadV3")
def _pad_v3(draw):
    x, mode = draw.tensor(), draw.pick(["constant", "constant", "reflect", "symmetric", "edge", "circular"])
    paddings = draw.indices((2 * x.ndim,), 3, negatives=mode == "constant" and draw.flag())
    value = draw.tensor((), draw.pick([None, np.float32])) if draw.flag() else None
    return [x, paddings, value], {"mode": mode, "paddings_contiguous": draw.flag()}


@_calls("Slice")
def _slice(draw):
    x = draw.tensor()
    offsets = [draw.int(0, size - 1) + draw.slip() for size in x.shape]
    sizes = [draw.int(-1, size - start) + draw.slip() for size, start in zip(x.shape, offsets, strict=True)]
    return [x, draw.ints(offsets), draw.ints(sizes)], {}


@_calls("StridedSlice")
def _strided_slice(draw):
    x = draw.tensor()
    count, bounds = draw.int(1, x.ndim), [*range(-5, 6), 2**31 - 1, -(2**31), 2**63 - 1, -(2**63)]
    begin, end = (np.array([draw.pick(bounds) for _ in range(count)]) for _ in range(2))
    strides = np.array([draw.pick([1, 1, 2, -1, -2, 2**63 - 1, -(2**63)]) for _ in range(count)]) * (not draw.slip())
    masks = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
    return [x, begin, end, strides], {name: draw.int(0, 7) for name in masks if draw.flag(0.3)}


@_calls("ConcatV2")
def _concat(draw):
    shape = draw.shape(1)
    axis = draw.int(0, len(shape) - 1)
    parts = [
        draw.tensor([draw.int(0, 3) if k == axis or draw.slip() else size for k, size in enumerate(shape)])
        for _ in range(draw.int(1, 3))
    ]
    return [parts, draw.ints(axis + draw.slip())], {}


@_calls("Pack")
def _pack(draw):
    shape = draw.shape()
    return [[draw.tensor(shape) for _ in range(draw.int(1, 3))]], {"axis": draw.axis(len(shape) + 1)}


@_calls("Split")
def _split(draw):
    x = draw.tensor()
    return [draw.ints(draw.axis(x.ndim)), x], {"num_split": draw.int(1, 3)}


@_calls("SplitV")
def _split_v(draw):
    x = draw.tensor(draw.shape(1))
    first = draw.int(0, x.shape[-1])
    sizes = [-1 if draw.flag(0.3) else size + draw.slip() for size in (first, x.shape[-1] - first)]
    return [x, draw.ints(sizes), draw.ints(-1)], {"num_split": 2}


@_calls("Unpack")
def _unpack(draw):
    x = draw.tensor(draw.shape(1))
    axis = draw.int(-x.ndim, x.ndim - 1)
    return [x], {"axis": axis, "num": max(1, x.shape[axis] + draw.slip())}


@_calls("TransData")
def _trans_data(draw):
    source, target, shape = draw.pick(
        [
            ("ND", "FRACTAL_NZ", draw.shape()),
            ("FRACTAL_NZ", "ND", (*draw.shape()[:1], 2, 1, 16, 16)),
            ("NHWC", "NC1HWC0", (2, 1, 3, 19)),
            ("NC1HWC0", "NCHW", (2, 2, 1, 3, 16)),
            ("NCHW", "HWCN", (2, 1, 3, 4)),
        ]
    )
    return [draw.tensor(shape)], {"src_format": source, "dst_format": target}


@_calls("Range")
def _range(draw):
    dtypes = [draw.pick([*FLOATING, np.int32, np.int64])] * 9 + [np.int64]
    numbers = [np.array(draw.pick([-6, -1, 0, 0.1, 0.7, 1, 2, 5.5, 9])).astype(draw.pick(dtypes)) for _ in range(3)]
    return numbers, {"is_closed": draw.flag()}


@_calls("Fill")
def _fill(draw):
    return [draw.ints([size + draw.slip() for size in draw.shape()]), draw.tensor(draw.pick([(), (1,)]))], {}


@_calls("OneHot")
def _one_hot(draw):
    x = draw.indices(draw.shape(), 5, negatives=True)
    return [x, draw.ints(draw.int(-1, 4)), draw.tensor(()), draw.tensor(())], {"axis": draw.axis(x.ndim + 1)}


@_calls("Tril Triu")
def _triangle(draw):
    return [draw.tensor(draw.shape(2))], {"diagonal": draw.pick([0, 1, -2, 2**63 - 1, -(2**63)])}


@_calls("GatherV2")
def _gather(draw):
    x, negatives = draw.tensor(draw.shape(1)), draw.flag()
    axis = draw.int(0, x.ndim - 1)
    batch = draw.int(0, axis)
    indices = draw.indices(
        (*(1 if draw.slip() else n for n in x.shape[:batch]), *draw.shape()[:2]), x.shape[axis], negatives
    )
    return [x, indices, draw.ints(axis)], {
        "batch_dims": batch,
        "negative_index_support": negatives != bool(draw.slip()),
    }


def _along_an_axis(draw):
    x = draw.tensor()
    axis = draw.int(0, x.ndim - 1)
    shape = [abs(draw.int(size - 1, size) + draw.slip()) for size in x.shape]
    return x, draw.indices(shape, x.shape[axis] if x.ndim else 1, draw.flag(0.2)), axis


@_calls("GatherElements")
def _gather_elements(draw):
    x, indices, axis = _along_an_axis(draw)
    return [x, indices], {"dim": axis}


@_calls("ScatterElements")
def _scatter_elements(draw):
    x, indices, axis = _along_an_axis(draw)
    updates = draw.tensor([abs(size + draw.slip()) for size in indices.shape])
    return [x, indices, updates], {"axis": axis, "reduction": draw.pick(["none", "add", "mul"])}


@_calls("GatherNd")
def _gather_nd(draw):
    x, negatives = draw.tensor(), draw.flag()
    indices = draw.indices((*draw.shape()[:2], draw.int(0, x.ndim)), min(x.shape, default=1), negatives)
    return [x, indices], {"negative_index_support": negatives != bool(draw.slip())}
