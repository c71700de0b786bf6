"""The driver's files and tools, and the platform's worker files."""

import threading
import time
from pathlib import Path

import pytest

from ge_builder.cluster.sources import _common, hccn, npu_info, npu_smi
from ge_builder.error import GeWarning, RankTableError
from tests.support.driver import npu_smi_text, program

CONF = "netmask_3=255.255.255.0\naddress_10=192.0.2.20\ntls_enable_2=0\naddress_2=192.0.2.12\n"
INFO = "ip=10:192.0.2.20,2:192.0.2.12\nhost=198.51.100.7\n"
SAVINGS = {
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "spaces": lambda text: text.replace("=", " = ").replace(",", " , ").replace("\n", " \n\n\t").encode(),
    "comments": lambda text: ("# 地址 address_2=x\n" + text.replace("\n", "  # ip=1\n")).encode("gbk"),
    "shell": lambda text: "".join(f'export {line}"\n'.replace("=", '="') for line in text.split()).encode(),
    "escaped commas": lambda text: text.replace(",", "\\,").encode(),
    "capitals": lambda text: text.upper().encode(),
    "wide": lambda text: text.replace(",", "，").replace(":", "：").encode(),
}


def file(content, name="npu_0.info"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


@pytest.mark.parametrize("saving", SAVINGS)
def test_files_as_people_save_them(saving):
    conf = hccn.read_conf(file(SAVINGS[saving](CONF), "hccn.conf"))
    assert list(conf.items()) == [(2, "192.0.2.12"), (3, None), (10, "192.0.2.20")]
    worker = npu_info.read_worker(file(SAVINGS[saving](INFO)))
    assert (worker.host, list(worker.devices.items())) == ("198.51.100.7", [(2, "192.0.2.12"), (10, "192.0.2.20")])


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (hccn.read_conf, CONF + "address_2=192.0.2.13", "line 5.*line 4"),
        (hccn.read_conf, "address_0 192.0.2.1", "line 1: can't read"),
        (hccn.read_conf, "#" * (2 << 20), "limit of 1 MiB"),
        (npu_info.read_worker, "ip=0:192.0.2.1", "no host="),
        (npu_info.read_worker, "ip=192.0.2.1\nhost=a", "line 1: can't read"),
        (npu_info.read_worker, "ip=0:192.0.2.1,0:192.0.2.2\nhost=a", "device 0 appears twice"),
        (npu_info.read_worker, "ip=0:192.0.2.1\nhost=10.*.*.*", "line 2.*real one"),
    ],
    ids=range(7),
)
def test_an_unclear_file_is_refused_at_its_line(read, content, message):
    with pytest.raises(RankTableError, match=message):
        read(file(content))


def test_a_placeholder_is_no_address():
    with pytest.warns(GeWarning, match="line 1.*x.x.x.x"):
        found = hccn.read_conf(file("address_0=x.x.x.x\naddress_1=0.0.0.0\naddress_2=\nIPv6address_3=2001:DB8::3"))
    assert found == {0: None, 1: None, 2: None, 3: "2001:db8::3"}


def test_a_worker_is_waited_for_until_its_file_is_whole():
    file(INFO)

    def late_worker():
        for content in ("", "ip=0:192.0.2.1\nhost=", "ip=0:192.0.2.1\nhost=b\n"):
            time.sleep(0.2)
            file(content, "npu_1.info")

    thread = threading.Thread(target=late_worker)
    thread.start()
    workers = npu_info.read_workers(Path(), 2, timeout=60)
    thread.join()
    assert [worker.host for worker in workers] == ["198.51.100.7", "b"]


def test_absent_workers_are_named():
    file(INFO, "npu_1.info")
    with pytest.raises(RankTableError, match=r"after 0.2 s.*npu_0.info, npu_2.info of 3"):
        npu_info.read_workers(Path(), 3, timeout=0.2)
    with pytest.raises(RankTableError, match=r"lacks npu_0.info"):
        npu_info.read_workers(Path(), None, timeout=0)


def test_a_tool_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(_common, "TOOL_SECONDS", 0.2)
    with pytest.raises(RankTableError, match="did not answer"):
        hccn.HccnTool(str(program("hccn_tool", "sleep 600"))).address(0)


def test_npu_smi_of_an_a2():
    assert npu_smi.parse_info(npu_smi_text({4: "OK", 10: "Alarm"}, {4: 21877})) == [
        npu_smi.Npu(4, "910B3", "OK", [(21877, "python3")]),
        npu_smi.Npu(10, "910B3", "Alarm"),
    ]


def test_npu_smi_of_a_card_with_two_chips():
    text = """
    | NPU   Name      | Health       | Power(W) |
    | Chip  Phy-ID    | Bus-Id       | AICore(%) |
    | 1     Ascend910 | OK           | 170.1 |
    | 0     2         | 0000:9D:00.0 | 0 |
    | 1     Ascend910 | Warning      | - |
    | 1     3         | 0000:9F:00.0 | 0 |
    | NPU   Chip      | Process id   | Process name | Process memory(MB) |
    | 1     1         | 77           | my job       | 120 |
    """
    assert npu_smi.parse_info(text) == [
        npu_smi.Npu(2, "Ascend910", "OK"),
        npu_smi.Npu(3, "Ascend910", "Warning", [(77, "my job")]),
    ]


def test_npu_smi_mappings():
    head = "\tNPU ID   Chip ID   Chip Logic ID   "
    assert npu_smi.parse_mapping(head + "Chip Name\n\t4  0  0  Ascend 910B3\n\t4  1  -  Mcu") == [4]
    assert npu_smi.parse_mapping(head + "Chip Phy-ID  Chip Name\n1 0 0 2 Ascend910\n1 1 1 3 Ascend910") == [2, 3]
