"""Lightning jobs of several real processes."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks._network import Network, free_port
from tests.support.environment import ROOT, require
from tests.support.jobs import state_of, wait_until
from tests.support.processes import cli, environment, execute, script

pytestmark = pytest.mark.slow
JOB = Path(__file__).with_name("job.py")


def test_a_script_starts_its_own_ranks_and_equals_stock_lightning():
    done = execute(sys.executable, JOB, "pytorch_lightning", 1, free_port(), timeout=280)
    assert Path("done0").exists() and Path("done1").exists()
    assert done.stderr.count("Lightning runs on the CPU") == 1


def test_two_hosts_with_a_world_size_that_counts_hosts_equal_stock_lightning():
    with Network() as network:
        require(network.is_real, "network namespaces can't be made here")
        command, hosts = [sys.executable, JOB, "lightning.pytorch", "2", str(free_port())], []
        for host, address in enumerate(network.addresses):
            variables = {"NODE_RANK": host, "WORLD_SIZE": 2, "HCCL_IF_IP": address, "OMP_NUM_THREADS": 1}
            variables = environment(GLOO_SOCKET_IFNAME=network.interface, **network.variables, **variables)
            with open(f"log{host}", "w") as log:
                hosts.append(subprocess.Popen([*network.prefix(host), *command], env=variables, stderr=log))
        try:
            statuses = [process.wait(280) for process in hosts]
        finally:
            for process in hosts:
                process.kill()
    assert statuses == [0, 0], Path("log0").read_text()[-3000:] + Path("log1").read_text()[-3000:]
    assert Path("done0").exists() and Path("done1").exists()


def test_the_sample_joins_the_launchers_ranks_stops_early_and_logs():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    output = cli("run", "-n", 2, ROOT / "samples/lightning/train.py", timeout=280).stdout
    ((accuracy, epochs, checkpoint),) = re.findall(r"test accuracy (\S+) after (\d+) epochs: (.*)", output)
    assert float(accuracy) > 0.93 and int(epochs) < 50 and Path(checkpoint).exists()
    (logs,) = Path("digits_run/logs").iterdir()
    assert len(EventAccumulator(str(logs)).Reload().Scalars("val_loss")) == int(epochs)


OLDER_SCRIPT = """
    import os, time
    from lightning_npu.accelerators.npu import NPUAccelerator
    from lightning_npu.plugins.npu import NpuMixedPrecisionPlugin
    from lightning_npu.strategies.npu import SingleNPUStrategy
    from lightning_npu.strategies.npu_parallel import NPUParallelStrategy
    import pytorch_lightning as pl
    from tests.lightning.training import loader, model_of, trainer_of

    def announce(model, logits, loss):
        print(os.getpid(), file=open(f"pid{model.global_rank}", "w"), flush=True)
        time.sleep(600)

    trainer = trainer_of(pl, accelerator=NPUAccelerator(), devices=[0, 1], strategy=NPUParallelStrategy())
    trainer.fit(model_of(pl, announce), loader())
"""


@pytest.mark.parametrize("victim", [0, 1])
def test_killing_a_rank_ends_the_job_even_while_the_other_computes(victim):
    """Rank 0 is started by `python`, or else is the one process of the launcher. It starts rank 1 itself."""
    text = OLDER_SCRIPT if victim else f"    import ge_builder; ge_builder.install_as_ge(){OLDER_SCRIPT}"
    command = [sys.executable, *["-m", "ge_builder", "run"] * victim, script(text)]
    files = [Path("pid0"), Path("pid1")]
    with open("log", "w") as log, subprocess.Popen(command, env=environment(), stderr=log) as job:
        try:
            wait_until(lambda: job.poll() or all(file.exists() and file.read_text() for file in files), 200)
            assert job.poll() is None, Path("log").read_text()
            pids = [int(file.read_text()) for file in files]
            os.kill(pids[victim], signal.SIGKILL)
            wait_until(lambda: not any(map(state_of, pids)), 15)
            assert job.wait(15) == (137 if victim else -9)
        finally:
            job.kill()
    assert not victim or "rank 1 was killed by signal 9" in Path("log").read_text()


def test_lightning_cli_under_torchrun():
    program = script("""
        import torch.distributed as dist
        from lightning.pytorch.cli import LightningCLI
        from lightning.pytorch.demos.boring_classes import BoringModel

        trainer = LightningCLI(BoringModel).trainer
        assert (dist.get_backend(), trainer.world_size, trainer.global_step) == ("ge", 2, 2)
        assert trainer.precision_plugin.scaler.get_scale() == 8
        assert trainer.strategy._ddp_kwargs["find_unused_parameters"]
    """)
    Path("config.yaml").write_text("""
        trainer:
          max_steps: 2
          accelerator: {class_path: ge_builder.lightning.NPUAccelerator}
          strategy: {class_path: ge_builder.lightning.NPUParallelStrategy, init_args: {find_unused_parameters: true}}
          plugins:
            - {class_path: ge_builder.lightning.NpuMixedPrecisionPlugin, init_args: {amp_level: O2, loss_scale: 8}}
    """)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    execute(*torchrun, program, "fit", "--config", "config.yaml", timeout=280)
    assert "ge_builder.lightning.NPUParallelStrategy" in Path("lightning_logs/version_0/config.yaml").read_text()


STAND_IN = """
    import sys, types, torch
    calls = []
    def recorded(name, result=None):
        return lambda *arguments: calls.append((name, *map(str, arguments))) or result
    npu = types.ModuleType("torch_npu.npu")
    npu.is_available, npu.device_count = lambda: True, lambda: 4
    npu.set_device, npu.empty_cache = recorded("set_device"), recorded("empty_cache")
    npu.memory_stats = recorded("memory_stats", {"allocated_bytes.all.current": 7})
    npu.utils = types.SimpleNamespace(
        is_support_inf_nan=lambda: False,
        get_npu_overflow_flag=lambda: True,
        clear_npu_overflow_flag=recorded("clear_npu_overflow_flag"),
    )
    torch.utils.rename_privateuse1_backend("npu")
    def hccl(request, options):
        calls.append(("hccl", request.group_rank, request.group_size))
        return torch.distributed.ProcessGroupGloo(request.store, request.group_rank, request.group_size)
    torch.distributed.Backend.register_backend("hccl", hccl, extended_api=True, devices=["npu"])
"""


def test_the_calls_to_a_stand_in_for_torch_npu():
    script(STAND_IN, "torch_npu.py")
    program = script("""
        from unittest import mock
        import lightning, pytest, torch
        from ge_builder.lightning import SingleNPUStrategy, _loss_scale, _strategies
        from torch_npu import calls

        def trainer(**options):
            return lightning.Trainer(accelerator="npu", logger=False, **options)

        assert trainer().strategy.parallel_devices == [torch.device("npu", index) for index in range(4)]
        assert str(trainer(devices=[2]).strategy.root_device) == "npu:2"
        assert str(trainer(devices=8, strategy=SingleNPUStrategy(3)).strategy.root_device) == "npu:3"
        with pytest.raises(ValueError, match="needs 8 devices, but torch.npu finds 4"):
            trainer(devices=8)
        with pytest.raises(RuntimeError, match="would train on cpu, though this machine has an NPU"):
            trainer(devices=1, strategy="single_device").strategy.setup_environment()

        strategy = trainer(devices=[1], strategy="npu_parallel").strategy
        strategy.setup_environment()
        with mock.patch.object(_strategies, "DistributedDataParallel") as ddp:
            strategy._setup_model("model")
        ddp.assert_called_once_with("model", device_ids=[1], find_unused_parameters=False)
        assert strategy.accelerator.get_device_stats(strategy.root_device) == {"allocated_bytes.all.current": 7}
        assert _loss_scale._take_overflow_flag()
        strategy.accelerator.teardown()
        print(*calls)
    """)
    calls = (
        "('set_device', 'npu:1') ('hccl', 0, 1) ('memory_stats', 'npu:1') ('clear_npu_overflow_flag',) ('empty_cache',)"
    )
    assert execute(sys.executable, program, GE_BUILDER_BACKEND="").stdout.strip() == calls
