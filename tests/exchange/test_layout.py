import json

import numpy as np
import pytest

from ge_builder import Groups
from ge_builder.error import GeError, PortabilityWarning
from ge_builder.exchange.layout import members_of, parse_group_list


def test_the_layout_is_a_grid_with_tensor_ranks_side_by_side():
    groups = Groups(tensor=4, pipeline=2, data=3)
    grid = np.arange(24).reshape(3, 2, 4)
    assert (groups.world_size, len(groups)) == (24, 6 + 12 + 8)
    for (d, p, t), rank in np.ndenumerate(grid):
        for axis, line, position in (
            ("tensor", grid[d, p], t),
            ("pipeline", grid[d, :, t], p),
            ("data", grid[:, p, t], d),
        ):
            own = groups.of(rank, axis)
            assert (groups[own.name], own.ranks, own.rank, own.size) == (tuple(line), tuple(line), position, len(line))


def test_the_option_is_ges_and_reads_back():
    groups = Groups({"ends": [3, 0]}, tensor=4)
    text = groups.options()["ge.exec.hcomGrouplist"]
    assert {"group_name": "ends", "group_rank_list": [3, 0]} in json.loads(text)
    assert Groups(parse_group_list(text, "it")) == groups


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Groups(tensor=0), "tensor is 0"),
        (lambda: Groups(data=2.5), "must be a number of ranks"),
        (lambda: Groups(tensor=2**20, data=2), "the most is"),
        (lambda: Groups([[0, 1]]), "must map each name"),
        (lambda: Groups({"a": [0, 0]}), "rank 0 twice"),
        (lambda: Groups({"a": [2]}, tensor=2), "lists rank 2"),
        (lambda: Groups({"tensor_0": [1]}, tensor=2), "its own group"),
        (lambda: Groups({"a": [0]}).of(0, "tensor"), "no layout"),
        (lambda: Groups(tensor=2).of(2, "tensor"), "ranks are 0 to 1"),
        (lambda: parse_group_list('{"a": [0]}', "it"), "is not a list"),
        (lambda: parse_group_list('[{"group_name": "a", "group_rank_list": ["0"]}]', "it"), "entry 0"),
        (
            lambda: parse_group_list(json.dumps([{"group_name": "a", "group_rank_list": [n]} for n in (0, 1)]), "it"),
            "rename",
        ),
    ],
)
def test_bad_groups(call, message):
    with pytest.raises((GeError, TypeError), match=message):
        call()


def test_a_group_that_hccl_would_sort_warns():
    assert members_of({"a": [1, 3]}, 4)["a"] == (1, 3)
    with pytest.warns(PortabilityWarning, match='group "b" .* HCCL sorts it'):
        assert members_of({"a": [1, 3], "b": [3, 1]}, 4)["b"] == (3, 1)
