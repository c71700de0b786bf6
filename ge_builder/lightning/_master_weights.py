"""The float32 copies that the optimizer updates while a model holds float16 weights."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

_KEPT_IN_FLOAT32 = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm)


class MasterWeights:
    """Turns a model's float32 parameters to float16 until `release`, but for those of normalisation layers."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        norms = (layer for layer in model.modules() if isinstance(layer, _KEPT_IN_FLOAT32))
        kept = {weight for layer in norms for weight in layer.parameters()}
        self._masters: dict[torch.Tensor, torch.Tensor] = {}
        for weight in model.parameters():
            if weight.dtype == torch.float32 and weight not in kept:
                self._masters[weight] = nn.Parameter(weight.data)
                weight.grad, weight.data = None, weight.data.half()
        self._optimizers: set[Any] = set()

    def follow_model(self, is_parallel: bool) -> None:
        """Move to the model's device, and start from rank 0's values, as DDP has made the model do."""
        for weight, master in self._masters.items():
            self._masters[weight] = master = nn.Parameter(master.data.to(weight.device))
            if is_parallel:
                torch.distributed.broadcast(master.data, 0)

    def give_to(self, optimizer: Any) -> None:
        """Put the masters in the place of their weights, also in groups that were added since the last call."""
        self._optimizers.add(optimizer)
        for weight, master in _replace_parameters(optimizer, self._masters):
            if state := optimizer.state.pop(weight, None):
                optimizer.state[master] = {name: _widened(value) for name, value in state.items()}

    def take_gradients(self) -> None:
        for weight, master in self._masters.items():
            if weight.grad is not None:
                master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
                weight.grad = None

    @torch.no_grad()
    def update_model(self, optimizer: Any) -> None:
        stepped = {master for group in optimizer.param_groups for master in group["params"]}
        for weight, master in self._masters.items():
            if master in stepped and master.grad is not None:
                weight.copy_(master)

    def widen(self, state: dict[str, Any]) -> None:
        """Put float32 values into the model's `state_dict`."""
        for name, weight in self._model.named_parameters(remove_duplicate=False):
            if name in state and weight in self._masters:
                state[name] = self._exact(weight)

    def release(self) -> None:
        """Give the model its float32 values back, and the optimizers the model's parameters."""
        for weight in self._masters:
            weight.grad, weight.data = None, self._exact(weight)
        weights = {master: weight for weight, master in self._masters.items()}
        for optimizer in self._optimizers:
            for master, weight in _replace_parameters(optimizer, weights):
                if master in optimizer.state:
                    optimizer.state[weight] = optimizer.state.pop(master)

    def _exact(self, weight: torch.Tensor) -> torch.Tensor:
        """The master's values, but the weight's own where the program has written to it."""
        master = self._masters[weight].data.to(weight.device)
        return torch.where(master.half() == weight.data, master, weight.data.float())


def _replace_parameters(optimizer: Any, by: dict[torch.Tensor, torch.Tensor]) -> Iterable[tuple[Any, Any]]:
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            if old in by:
                group["params"][index] = by[old]
                yield old, by[old]


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype == torch.float16 else value
