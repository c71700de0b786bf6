"""`GE_BUILDER_CHECK_NUMERICS=1`: stop at the first NaN or infinity."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from ge_builder.error import NumericsError
from ge_builder.ir import Array, Node, TensorType
from ge_builder.ir.dtypes import COMPLEX, FLOATING


def checks_numerics() -> bool:
    return os.environ.get("GE_BUILDER_CHECK_NUMERICS", "").strip() not in ("", "0")


def require_finite(node: Node, results: Sequence[Array], rank: int) -> None:
    for array in results:
        x = TensorType.of(array)
        if x.dtype in FLOATING | COMPLEX and (bad := ~np.isfinite(array)).any():
            first = np.unravel_index(bad.argmax(), array.shape)
            raise NumericsError(
                f"rank {rank}: {node.op_type} {node.label} gave {'NaN' if np.isnan(array[first]) else 'infinity'} at "
                f"{[int(k) for k in first]} of its {x} output ({bad.sum()} of {array.size} elements are not finite)"
            )
