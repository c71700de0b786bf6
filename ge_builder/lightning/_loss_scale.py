"""The factor that keeps small float16 gradients from becoming zero."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ge_builder.lightning._devices import npu

_FIRST, _LARGEST, _GROWS_AFTER = 2.0**16, 2.0**24, 2000
"""apex's values."""
_SMALLEST = 2.0**-24


class LossScale:
    """A fixed scale, or a dynamic one that halves on an overflow and doubles after 2,000 steps without one.

    torch's `GradScaler` has no fixed scale, and torch_npu's lets a fixed one overflow unseen.
    """

    def __init__(self, fixed: float | None) -> None:
        self._is_dynamic = fixed is None
        self._scale = self._applied = fixed or _FIRST
        self._good_steps = 0

    def get_scale(self) -> float:
        return self._scale

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        self._applied = self._scale
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) * self._scale

    def unscale(self, parameters: Iterable[torch.Tensor], device: torch.device) -> bool:
        """Divide the gradients by the scale of the last loss, and say whether any of them has overflowed."""
        found = torch.zeros((), dtype=torch.float32, device=device)
        inverse = torch.full_like(found, 1 / self._applied)
        by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
        for gradient in (parameter.grad for parameter in parameters if parameter.grad is not None):
            values = gradient._values() if gradient.is_sparse else gradient
            values = torch.view_as_real(values) if values.is_complex() else values
            by_dtype.setdefault(values.dtype, []).append(values)
        for gradients in by_dtype.values():
            torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, inverse)
        return (device.type == "npu" and _take_overflow_flag()) or bool(found)

    def update(self, overflowed: bool) -> None:
        if self._is_dynamic:
            self._good_steps = 0 if overflowed else self._good_steps + 1
            if overflowed:
                self._scale = max(self._applied / 2, _SMALLEST)
            elif self._good_steps >= _GROWS_AFTER:
                self._scale, self._good_steps = min(self._scale * 2, _LARGEST), 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self._scale, "good_steps": self._good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A fixed scale stays as it was given."""
        if self._is_dynamic:
            self._scale, self._good_steps = float(state["scale"]), int(state["good_steps"])


def _take_overflow_flag() -> bool:
    """The first Ascend 910 saturates where others give infinity, and raises a flag."""
    utils = npu().utils
    if utils.is_support_inf_nan():
        return False
    raised = bool(utils.get_npu_overflow_flag())
    utils.clear_npu_overflow_flag()
    return raised
