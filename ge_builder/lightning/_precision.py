"""Mixed precision with apex's levels."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ge_builder.error import InvalidValueError, UnsupportedError
from ge_builder.lightning._loss_scale import LossScale
from ge_builder.lightning._master_weights import MasterWeights
from ge_builder.lightning._packages import calling_connector, in_each

if TYPE_CHECKING:
    _Precision: Any = object
else:
    _Precision = type("Precision", in_each("plugins.Precision"), {})

_LEVELS = ("O0", "O1", "O2")


class NpuMixedPrecisionPlugin(_Precision):  # type: ignore[misc]
    """Mixed precision on torch's autocast. A step whose gradients overflow on any rank is skipped on all.

    Args:
        amp_level: "O0" is float32. "O1" runs suitable operators in float16. "O2" also keeps the model's weights in
            float16, and float32 copies of them in the optimizer.
        loss_scale: A fixed factor for the loss, or "dynamic". By default it is dynamic, and "O0" has none.
    """

    def __init__(self, amp_level: str = "O1", loss_scale: float | str | None = None) -> None:
        if amp_level not in _LEVELS:
            hint = " (the letter O, then a digit)" if str(amp_level).startswith("0") else ""
            raise InvalidValueError(f'amp_level is {amp_level!r}; use "O0", "O1" or "O2"{hint}')
        self.amp_level, self.loss_scale = amp_level, loss_scale
        self.precision = "32-true" if amp_level == "O0" else "16-mixed"
        self.scaler = None if amp_level == "O0" and loss_scale is None else LossScale(_fixed(loss_scale))
        self._module: Any = None
        self._masters: MasterWeights | None = None
        self._overflowed: dict[Any, bool] = {}
        """For each optimizer whose gradients are unscaled already, whether they overflowed on this rank."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(amp_level={self.amp_level!r}, loss_scale={self.loss_scale!r})"

    def __format__(self, specification: str) -> str:
        # Lightning refuses `precision=16` beside any precision plugin, and puts the plugin into its message.
        advice = "  <- keep this plugin, and delete the argument precision=... from Trainer(...): amp_level replaces it"
        return f"{self!r}{advice if calling_connector() else ''}"

    def convert_module(self, module: Any) -> Any:
        self._module = module
        if self.amp_level == "O2" and self._masters is None:
            self._masters = MasterWeights(module)
        return module

    def connect(self, model: Any, optimizers: list[Any], lr_schedulers: list[Any]) -> tuple[Any, list[Any], list[Any]]:
        if self._masters and self._module.trainer.state.fn == "fit":
            self._masters.follow_model(self._module.trainer.world_size > 1)
            for optimizer in optimizers:
                self._masters.give_to(optimizer)
        return model, optimizers, lr_schedulers

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        if self.amp_level == "O0":
            return contextlib.nullcontext()
        # A cached cast would outlive an optimizer's step in the middle of a `training_step`.
        return torch.autocast(self._module.device.type, torch.float16, cache_enabled=False)

    def pre_backward(self, tensor: torch.Tensor, module: Any) -> Any:
        self._overflowed.clear()
        return super().pre_backward(self.scaler.scale(tensor) if self.scaler else tensor, module)

    def post_backward(self, tensor: torch.Tensor, module: Any) -> Any:
        # While DDP only accumulates, the gradients stay where its next all-reduce will find them.
        if self._masters and getattr(module.trainer.strategy.model, "require_backward_grad_sync", True):
            self._masters.take_gradients()
        return super().post_backward(tensor, module)

    def unscale_gradients(self, optimizer: Any) -> None:
        optimizer = getattr(optimizer, "_optimizer", optimizer)
        if self.scaler and optimizer not in self._overflowed:
            if self._masters:
                self._masters.give_to(optimizer)
                self._masters.take_gradients()
            self._overflowed[optimizer] = self.scaler.unscale(self.main_params(optimizer), self._module.device)

    def clip_gradients(self, optimizer: Any, *arguments: Any, **options: Any) -> None:
        self.unscale_gradients(optimizer)
        super().clip_gradients(optimizer, *arguments, **options)

    def _clip_gradients(self, model: Any, *arguments: Any, **options: Any) -> None:
        # Each package's method acts only on a model of its own.
        for base in in_each("plugins.Precision"):
            base._clip_gradients(self, model, *arguments, **options)

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **options: Any) -> Any:
        if self.scaler is None:
            return super().optimizer_step(optimizer, model=model, closure=closure, **options)
        if isinstance(optimizer, torch.optim.LBFGS):
            raise UnsupportedError('LBFGS can\'t work with a scaled loss; use amp_level="O0" and no loss_scale')
        result = closure()
        self.unscale_gradients(optimizer)
        overflowed = model.trainer.strategy.reduce_boolean_decision(self._overflowed[optimizer], all=False)
        self._after_closure(model, optimizer)
        if not overflowed:
            optimizer.step(**options)
            if self._masters:
                self._masters.update_model(optimizer)
        self.scaler.update(overflowed)
        self._overflowed.pop(optimizer, None)
        return result

    def state_dict(self) -> dict[str, Any]:
        return self.scaler.state_dict() if self.scaler else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler:
            self.scaler.load_state_dict(state_dict)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._masters:
            self._masters.widen(checkpoint["state_dict"])

    def teardown(self) -> None:
        if self._masters:
            self._masters.release()
            self._masters = None


def _fixed(loss_scale: Any) -> float | None:
    if loss_scale is None or loss_scale == "dynamic":
        return None
    with contextlib.suppress(TypeError, ValueError):
        if not isinstance(loss_scale, bool) and 0 < float(loss_scale) < math.inf:
            return float(loss_scale)
    raise InvalidValueError(f'loss_scale is {loss_scale!r}; give a number above 0, or "dynamic"')
