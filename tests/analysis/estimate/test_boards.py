"""Boards by name and from files."""

import json
from pathlib import Path

import pytest

from ge_builder import estimate
from ge_builder.error import InvalidValueError
from ge_builder.es import all as ge
from tests.support.paper_graphs import weightless

OWN = 'name = "机房 A"\nlike = "910B4"\nmemory_gib = 48\n\n[links.network]\ngb_per_s = 12.5\n'


def board(given):
    return estimate(weightless(ge.Exp, [8]), given).board


@pytest.mark.parametrize(
    ("names", "cores", "megahertz", "gib"),
    [
        ("910B1 910_9391 910_9392", 24, 1850, 64),
        ("910B2 910B2C 910_9381 Ascend910_9382", 24, 1800, 64),
        ("910b3 910_9372", 20, 1800, 64),
        ("910B4-1 910_9362", 20, 1500, 64),
        ("910B4 910_9363", 20, 1500, 32),
    ],
)
def test_the_peaks_follow_from_cores_and_clock(names, cores, megahertz, gib):
    for chip in map(board, names.split()):
        cube, vector = cores * megahertz * 1e6 * 2 * 16**3, 2 * cores * megahertz * 1e6 * 128
        assert (chip.fp16_rate, chip.int8_rate, chip.vector_rate) == pytest.approx((cube, 2 * cube, vector), rel=1e-3)
        assert chip.memory_bytes == gib << 30 and ".ini" in chip.source


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_a_file_changes_only_what_it_states(encoding):
    table = {"name": "机房 A", "like": "910B4", "memory_gib": 48, "links": {"network": {"gb_per_s": 12.5}}}
    Path("own.toml").write_text(OWN, encoding, newline="\r\n")
    Path("own.json").write_text(json.dumps(table, ensure_ascii=False), encoding)
    chip, base = board("own.toml"), board("910B4")
    assert chip == board(Path("own.json")) == board(table)
    assert (chip.name, chip.memory_bytes, chip.fp16_rate) == ("机房 A", 48 << 30, base.fp16_rate)
    assert chip.links == (base.links[0], base.links[1]._replace(bandwidth=12.5e9))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it lacks memory_gib, reserved_gib"),
        ("like = 910B3", r"is not valid TOML: .*line 1"),
        ('{"like": "910B3", "l2_mib": 1, "l2_mib": 2}', "'l2_mib' stands twice"),
        ('like = "910B"', "the older chip"),
        (OWN.replace("memory_gib", "memory_gb"), "no key 'memory_gb'; did you mean memory_gib"),
        (OWN.replace("48", '"48 GB"'), "no quotes and no unit"),
        (OWN.replace("48", "68719476736"), "in the unit that its name gives"),
        (OWN.replace("48", "nan"), "must be above 0"),
        (OWN.replace("48", "2"), "leaves nothing"),
        (OWN.replace("12.5", "0"), "links.network.gb_per_s is 0"),
        (OWN + "[links.pod]\nranks = 64", "it lacks links.pod.gb_per_s"),
        (OWN + "[links.card]\nranks = 3\ngb_per_s = 1\nlatency_us = 0", "must be a multiple of links.card.ranks"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(text, message):
    Path("own.toml").write_text(text)
    with pytest.raises(InvalidValueError, match=f"^own.toml: .*{message}"):
        board("own.toml")


def test_an_unknown_name_lists_the_boards():
    with pytest.raises(InvalidValueError, match="no board 'H100'; use one of 910B1, 910B2"):
        board("H100")
