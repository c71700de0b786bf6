"""The strategies for one card and for data parallelism."""

from __future__ import annotations

import socket
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ge_builder import torch_backend
from ge_builder._source import warn
from ge_builder.error import ArgumentTypeError, InvalidValueError, PortabilityWarning
from ge_builder.exchange.wording import name_ranks
from ge_builder.lightning._accelerator import NPUAccelerator
from ge_builder.lightning._devices import Devices, hccl_refusal, torch_device
from ge_builder.lightning._environment import Environment
from ge_builder.lightning._launcher import Launcher, end_with_parent
from ge_builder.lightning._packages import LateBase, accept_as, calling_connector, in_each, package_of

_LACKING = "found no checkpoint"

if TYPE_CHECKING:
    _LateBase: Any = object  # the attributes of a base that is chosen at run time are unknown
else:
    _LateBase = LateBase


class _NPUStrategy(_LateBase):  # type: ignore[misc]
    """What both strategies share."""

    _given_accelerator: Any = None

    @property
    def _accelerator(self) -> Any:
        """Lightning asks a strategy for this first. A Trainer that names no accelerator gets the NPU."""
        if self._given_accelerator is None and (connector := calling_connector()):
            return NPUAccelerator() if connector._accelerator_flag == "auto" else None
        return self._given_accelerator

    @_accelerator.setter
    def _accelerator(self, accelerator: Any) -> None:
        self._given_accelerator = accelerator

    def _configure_launcher(self) -> None:
        if connector := calling_connector():
            self._rebase(package_of(connector))

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(cls.strategy_name, cls, description=cls.__name__, override=True)


class SingleNPUStrategy(_NPUStrategy):
    """Trains on one card, whatever the Trainer's `devices` says.

    Args:
        device_index: The card's logical id.
    """

    strategy_name = "single_npu"
    _base = "strategies.SingleDeviceStrategy"

    def __init__(self, device_index: int = 0, **options: Any) -> None:
        if type(device_index) is not int:
            raise ArgumentTypeError(f"device_index takes a card's logical id, such as 0, not {device_index!r}")
        if device_index < 0:
            raise InvalidValueError(f"device_index is {device_index}; a card's id is 0 or more")
        super().__init__(**options)
        self.device_index = device_index

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if isinstance(self.accelerator, NPUAccelerator):
            self._root_device = torch_device(self.device_index)


class NPUParallelStrategy(_NPUStrategy):
    """Data parallelism with one process for each card, over HCCL on NPUs and over the back end "ge" on the CPU.

    Other arguments are those of Lightning's `DDPStrategy` and of `DistributedDataParallel`.

    Args:
        find_unused_parameters: Whether some parameters may get no gradient in a step.
        process_group_backend: Another back end of `torch.distributed`.
        start_method: "popen" runs the script again for each rank; the others are those of `multiprocessing`.
        timeout: How long a collective waits for the other ranks.
    """

    strategy_name = "npu_parallel"
    _base = "strategies.DDPStrategy"

    def __init__(
        self,
        *,
        find_unused_parameters: bool = False,
        process_group_backend: str | None = None,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        timeout: timedelta = timedelta(minutes=30),
        **options: Any,
    ) -> None:
        options |= {"process_group_backend": process_group_backend, "start_method": start_method, "timeout": timeout}
        super().__init__(find_unused_parameters=find_unused_parameters, **options)
        self._must_compare_checkpoints = False
        end_with_parent()

    def set_world_ranks(self) -> None:
        plain = in_each("plugins.environments.LightningEnvironment")
        if type(self.cluster_environment) in plain + in_each("plugins.environments.TorchElasticEnvironment"):
            self.cluster_environment: Any = Environment()
        super().set_world_ranks()

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        environment = self.cluster_environment
        if isinstance(environment, Environment) and environment.is_joining and self.num_nodes == 1:
            self.num_nodes: int = -(-self.world_size // self.num_processes)
        if isinstance(environment, Environment) and (self._start_method == "popen" or environment.is_joining):
            self._launcher = Launcher(environment, self.num_processes, self.num_nodes)
        else:
            self._package.strategies.DDPStrategy._configure_launcher(self)
        if self.is_global_zero and isinstance(self.accelerator, NPUAccelerator) and (connector := calling_connector()):
            ids = Devices().physical(connector._devices_flag)
            if refusal := hccl_refusal(ids, self.num_nodes):
                warn(refusal, PortabilityWarning)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """A rank table may give hosts different numbers of ranks."""
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def _get_process_group_backend(self) -> str:
        return self._process_group_backend or ("hccl" if self.root_device.type == "npu" else torch_backend.NAME)

    def setup_distributed(self) -> None:
        """As Lightning does, but without binding the group to a device: HCCL takes the one that `set_device` chose."""
        ddp = self._package.strategies.ddp
        ddp.reset_seed()
        self.set_world_ranks()
        self._process_group_backend: str = self._get_process_group_backend()
        ddp._init_dist_connection(self.cluster_environment, self._process_group_backend, timeout=self._timeout)

    def setup_environment(self) -> None:
        super().setup_environment()
        self._must_compare_checkpoints = True

    def setup(self, trainer: Any) -> None:
        self._compare_checkpoints(None, None)
        super().setup(trainer)

    def _setup_model(self, model: torch.nn.Module) -> DistributedDataParallel:
        """As Lightning does, but for the CUDA stream that it makes for any device."""
        return DistributedDataParallel(model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)

    def _register_ddp_hooks(self) -> None:
        """Lightning registers a communication hook for CUDA alone."""
        register = self._package.strategies.ddp._register_ddp_comm_hook
        register(self.model, self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper)

    def process_dataloader(self, dataloader: Any) -> Any:
        """Tell the sampler its epoch. Lightning does so only after a resumed run's workers have drawn from epoch 0."""
        loop = self.lightning_module.trainer.fit_loop
        if self.lightning_module.trainer.training:
            epochs = loop.epoch_progress.current
            has_no_batch_left = epochs.started > epochs.processed and loop.epoch_loop.batch_progress.is_last_batch
            self._package.loops.fit_loop._set_sampler_epoch(dataloader, epochs.processed + has_no_batch_left)
        return dataloader

    def load_checkpoint(self, checkpoint_path: Any, *arguments: Any, **options: Any) -> Any:
        try:
            checkpoint = super().load_checkpoint(checkpoint_path, *arguments, **options)
        except Exception as error:
            self._compare_checkpoints(checkpoint_path, error)
            raise
        self._compare_checkpoints(checkpoint_path, checkpoint)
        return checkpoint

    def _compare_checkpoints(self, path: Any, loaded: dict[str, Any] | Exception | None) -> None:
        """Once in each run, with or without a checkpoint: raise on all ranks unless all start from the same state."""
        if not self._must_compare_checkpoints:
            return
        self._must_compare_checkpoints = False
        if isinstance(loaded, dict):
            state = f"read epoch {loaded.get('epoch')}, step {loaded.get('global_step')} from"
        elif isinstance(loaded, Exception) and not isinstance(loaded, FileNotFoundError):
            state = f"got {type(loaded).__name__} from"
        else:
            state = _LACKING
        reports: list[Any] = [None] * self.world_size
        dist.all_gather_object(reports, (state, socket.gethostname(), "" if path is None else str(path)))
        states = {state for state, _, _ in reports}
        if len(states) == 1:
            return
        alike: dict[tuple[str, str, str], list[int]] = {}
        for rank, report in enumerate(reports):
            alike.setdefault(report, []).append(rank)
        lines = [f"  {name_ranks(ranks)} on {host} {what} {file}" for (what, host, file), ranks in alike.items()]
        advice = "Rank 0 alone writes checkpoints: keep them on a shared file system, or copy this one to every host."
        kind = FileNotFoundError if _LACKING in states else InvalidValueError
        raise kind("\n".join(["the ranks do not have the same checkpoint", *lines, advice]))


accept_as(SingleNPUStrategy._base, SingleNPUStrategy)
accept_as(NPUParallelStrategy._base, NPUParallelStrategy)
