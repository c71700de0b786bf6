"""What a Trainer makes of its arguments and of the process's variables."""

import os
import pickle
import sys

import pytest

from ge_builder.cluster import Rank, RankTable
from ge_builder.cluster.hardware import Chip
from ge_builder.error import ArgumentTypeError, BackendError, InvalidValueError, PortabilityWarning
from tests.support.processes import cli, script

VISIBLE = {"ASCEND_RT_VISIBLE_DEVICES": "4,5,6,7"}
TABLE = {"RANK_TABLE_FILE": "table.json"}


@pytest.fixture
def trainer(adaptor):
    import lightning

    places = enumerate([("a", 6), ("a", 5), ("b", 7)])
    RankTable([Rank(rank, *place, device_ip=f"192.0.2.{rank + 1}") for rank, place in places]).save("table.json")

    def make(variables=(), **options):
        os.environ.update(variables)
        return lightning.Trainer(**{"accelerator": "npu", "logger": False} | options)

    return make


@pytest.mark.parametrize(
    ("variables", "devices", "ids"),
    [
        ({}, "auto", [0]),
        ({}, 2, [0, 1]),
        ({}, "3, 1", [3, 1]),
        ({}, "2,", [2]),
        (VISIBLE, "auto", [0, 1, 2, 3]),
        (TABLE, -1, [6, 5]),
        (TABLE | VISIBLE, 1, [2]),
        (TABLE | VISIBLE | {"NODE_RANK": "1"}, "auto", [3]),
        (TABLE | VISIBLE | {"RANK_ID": "1"}, [1, 2], [2, 1]),
        ({"LOCAL_WORLD_SIZE": "2"}, "auto", [0, 1]),
    ],
)
def test_devices_are_logical_ids(adaptor, trainer, variables, devices, ids):
    os.environ.update(variables)
    assert adaptor.NPUAccelerator.parse_devices(devices) == ids


@pytest.mark.parametrize(
    ("variables", "devices", "words"),
    [
        (VISIBLE, [4, 5], r"shows \[4, 5, 6, 7\].*for the physical device 4 write 0"),
        (VISIBLE, 8, "needs 8 devices"),
        (TABLE, [0, 1], r"table.json gives this host the physical devices \[6, 5\]"),
        ({}, [1, 1], "each once"),
        ({}, -2, "no count"),
        ({}, "two", "can't be read"),
        ({}, 10**9, "at most 64"),
        ({}, [0.5], "wrong type"),
        ({}, True, "wrong type"),
    ],
)
def test_bad_devices_are_refused(trainer, variables, devices, words):
    with pytest.raises((InvalidValueError, ArgumentTypeError), match=words):
        trainer(variables, devices=devices)


def test_the_strategies_belong_to_the_trainers_package(adaptor, package):
    class Own(adaptor.NPUParallelStrategy):
        def barrier(self):
            return super().barrier.__func__

    def strategy(**options):
        return package.Trainer(logger=False, **options).strategy

    assert strategy(strategy=Own(), devices=[0, 1]).barrier() is package.strategies.DDPStrategy.barrier
    for name in ("auto", "ddp", "npu_parallel"):
        assert isinstance(strategy(accelerator="npu", devices=2, strategy=name), adaptor.NPUParallelStrategy)
    assert strategy(accelerator="npu", devices=[3]).device_index == 3
    single = strategy(devices=[0, 1, 2], strategy=adaptor.SingleNPUStrategy(device_index=5))
    assert isinstance(single.accelerator, adaptor.NPUAccelerator) and single.world_size == 1
    copy = pickle.loads(pickle.dumps(single))
    assert type(copy) is type(single) and copy.device_index == 5
    with pytest.raises(ValueError, match=r"delete the argument precision=\.\.\. from Trainer"):
        strategy(accelerator="npu", precision=16, plugins=adaptor.NpuMixedPrecisionPlugin())


MASTER = {"MASTER_ADDR": "127.0.0.1", "NODE_RANK": "1"}
LAUNCHED = {"RANK": "2", "LOCAL_RANK": "0", "WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "1", "GROUP_RANK": "1"}


@pytest.mark.parametrize(
    ("variables", "options", "place"),
    [
        (MASTER | {"WORLD_SIZE": "2"}, {"devices": 4, "num_nodes": 2}, (4, 8)),
        (MASTER | {"WORLD_SIZE": "8", "LOCAL_RANK": "3"}, {"devices": 4, "num_nodes": 2}, (7, 8)),
        (LAUNCHED, {"strategy": "npu_parallel"}, (2, 3)),
        (LAUNCHED, {}, (2, 3)),
        (MASTER | {"WORLD_SIZE": "3"}, {"devices": 4, "num_nodes": 2}, "counts neither the hosts"),
        ({}, {"num_nodes": 2}, "needs MASTER_ADDR and NODE_RANK"),
        (MASTER, {"devices": 2}, "NODE_RANK is 1, but num_nodes=1"),
        (LAUNCHED, {"devices": 2}, "the launcher started 1 rank"),
    ],
)
def test_a_ranks_place_in_the_job(trainer, variables, options, place):
    strategy = trainer(variables, **options).strategy
    if isinstance(place, str):
        with pytest.raises(InvalidValueError, match=place):
            strategy.launcher.launch(pytest.fail)
    else:
        strategy.cluster_environment.validate_settings(strategy.num_processes, strategy.num_nodes)
        assert strategy.distributed_sampler_kwargs == dict(zip(("rank", "num_replicas"), place, strict=True))


def test_card_counts_that_hccl_refuses(trainer, monkeypatch):
    with pytest.warns(PortabilityWarning, match="1, 2, 4 or 8 cards on a host, not 3"):
        trainer(devices=3)
    with pytest.warns(PortabilityWarning, match=r"from 0-3 or from 4-7, not \[3, 4\]"):
        trainer(devices=[3, 4])
    monkeypatch.setattr("ge_builder.lightning._devices.chips", lambda: [Chip("c1:00.0", "d802")])
    assert trainer(devices=3).world_size == 3
    with pytest.warns(PortabilityWarning, match="at most 8 cards"):
        trainer(devices=16, num_nodes=2)


def test_a_machine_with_an_npu_never_gets_the_cpu_unasked(trainer, monkeypatch):
    monkeypatch.setattr("ge_builder.lightning._devices.chips", lambda: [Chip("c1:00.0", "d802")])
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(BackendError, match=r"has an Ascend A2.*torch_npu can't be imported.*GE_BUILDER_BACKEND=cpu"):
        trainer({"GE_BUILDER_BACKEND": ""})
    assert trainer({"GE_BUILDER_BACKEND": "cpu"}).strategy.root_device.type == "cpu"


def test_an_installed_older_adaptor_keeps_its_name(tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "lightning_npu.py").write_text("OWNER = 'theirs'")
    program = script(f"""
        import sys
        sys.path.append({str(site)!r})
        import lightning_npu
        print(lightning_npu.OWNER, "torch" in sys.modules)
    """)
    assert cli("run", program).stdout == "theirs False\n"
