# Generated from operator prototypes; do not edit.
# fmt: off
# ruff: noqa: B006, B008, E501, F401, I001, RUF022, RUF100
"""The operators of the family `rotary`."""

from collections.abc import Sequence as _Sequence
from typing import NamedTuple as _NamedTuple
from typing import cast as _cast

from ge_builder.es._call import Derived as _Derived
from ge_builder.es._call import call as _call
from ge_builder.es._outputs import several_outputs as _several_outputs
from ge_builder.es.graph_builder import GraphBuilder
from ge_builder.es.tensor_holder import TensorHolder
from ge_builder.es.tensor_like import TensorLike
from ge_builder.graph import DataType, Graph, Tensor
from ge_builder.graph._arguments import Ints as _Ints
from ge_builder.ops.registry import prototype as _prototype

__ge_builder_generated__ = True
_Holders = list[TensorHolder]


@_several_outputs
class ApplyRotaryPosEmbOutput(_NamedTuple):
    """The outputs of `ApplyRotaryPosEmb`."""

    ref_query: TensorHolder
    ref_key: TensorHolder


def ApplyRotaryPosEmb(
    query: TensorLike,
    key: TensorLike,
    cos: TensorLike,
    sin: TensorLike,
    *,
    layout: int = 1,
    rotary_mode: str = "half",
) -> ApplyRotaryPosEmbOutput:
    """Rotate query and key in place: x = x * cos + rot(x) * sin on the last axis.

    `layout` 1 is BSND, 2 SBND, 3 BNSD and 4 TND; cos and sin have N = 1. If they are narrower than a head, only its
    first elements are rotated. `rotary_mode` "half", "interleave" and "quarter" are modes 0, 1 and 2 of
    RotaryPositionEmbedding.

    - Warns of what A2 boards refuse: layouts 2 and 3, a D other than 64 or 128, a mode other than "half", mixed
      dtypes, and tables that broadcast over the batch or the tokens.
    """
    return ApplyRotaryPosEmbOutput(*_call(_prototype("ApplyRotaryPosEmb"), (query, key, cos, sin), {"layout": layout, "rotary_mode": rotary_mode}))


def InterleaveRope(x: TensorLike, cos: TensorLike, sin: TensorLike) -> TensorHolder:
    """RotaryPositionEmbedding's mode 3, as DeepSeek uses it: x is [B, N, S, D], and cos and sin [B, 1, S or 1, D].

    - Warns unless D is 64 and the operands have those shapes.
    """
    return _cast(TensorHolder, _call(_prototype("InterleaveRope"), (x, cos, sin), {}))


@_several_outputs
class RopeWithSinCosCacheOutput(_NamedTuple):
    """The outputs of `RopeWithSinCosCache`."""

    queryOut: TensorHolder
    keyOut: TensorHolder


def RopeWithSinCosCache(
    positions: TensorLike,
    queryIn: TensorLike,
    keyIn: TensorLike,
    cosSinCache: TensorLike,
    *,
    numQHeads: int,
    numKHeads: int,
    headSize: int,
    mropeSection: _Ints = [0, 0, 0],
    qStride: int = 0,
    kStride: int = 0,
    isNeoxStyle: bool = True,
) -> RopeWithSinCosCacheOutput:
    """Rotate the first R elements of each head of queryIn and keyIn, which are [T, heads * headSize], as vLLM does.

    Row positions[t] of `cosSinCache` holds token t's R / 2 cosines and then as many sines. With `isNeoxStyle` the
    halves of those elements are paired, and otherwise neighbours. With `mropeSection`, positions is [3, T], and each
    of its rows picks that many of the angles in turn. `qStride` and `kStride` are the lengths of a token's row; 0 is
    taken as that length (a guess).

    - Warns of a headSize or an R above 128 or that is no multiple of 64 bytes, and of a stride of 0.
    - Refuses any other stride, which reads memory outside the operand.
    """
    return RopeWithSinCosCacheOutput(*_call(_prototype("RopeWithSinCosCache"), (positions, queryIn, keyIn, cosSinCache), {"numQHeads": numQHeads, "numKHeads": numKHeads, "headSize": headSize, "mropeSection": mropeSection, "qStride": qStride, "kStride": kStride, "isNeoxStyle": isNeoxStyle}))


def RotaryMul(x: TensorLike, r1: TensorLike, r2: TensorLike) -> TensorHolder:
    """y = x * r1 + concat(-b, a) * r2, where a and b are the halves of x's last axis.

    r1 is the cosine and r2 the sine. Both are as wide as that whole axis, and broadcast over the others.
    """
    return _cast(TensorHolder, _call(_prototype("RotaryMul"), (x, r1, r2), {}))


def RotaryPositionEmbedding(
    x: TensorLike,
    cos: TensorLike,
    sin: TensorLike,
    rotate: TensorLike | None = None,
    *,
    mode: int = 0,
) -> TensorHolder:
    """y = x * cos + rot(x) * sin on the last axis. cos and sin are as wide as that axis, and broadcast over the others.

    By `mode`, rot turns 0: the halves (a, b) into (-b, a); 1: each adjacent pair (a, b) into (-b, a); 2: the quarters
    (a, b, c, d) into (-b, a, -d, c). Mode 3 reorders x to its even positions and then its odd ones, and goes on as
    mode 0; y stays reordered. With the square matrix `rotate`, rot(x) is x @ rotate in every mode.

    - Warns of what A2 boards refuse: a last axis of 896 or more, modes 2 and 3, tables that differ from each other
      or from x's dtype, and in mode 1 tables that vary along more than one other axis, or B * N of 1000 or more.
    """
    return _cast(TensorHolder, _call(_prototype("RotaryPositionEmbedding"), (x, cos, sin, rotate), {"mode": mode}))
