import numpy as np
import pytest

from ge_builder.exchange.matching import are_paired, find_mismatch
from ge_builder.exchange.request import Origin
from ge_builder.exchange.signature import WORLD_GROUP, sign
from ge_builder.exchange.waits import Wait, reaches_cycle
from ge_builder.exchange.wording import name_ranks


def call(shape=(8, 64), dtype="float16", method="all_reduce", rank=0, **options):
    origin = Origin("HcomAllReduce", "model.py:31")
    return sign(method, WORLD_GROUP, origin, dtype and np.dtype(dtype), shape, options, rank, 8)


def test_agreeing_ranks_share_a_line():
    calls = [call((6, 64) if rank == 5 else (8, 64)) for rank in range(8)]
    assert str(find_mismatch(calls, range(8), 3)) == (
        'collective 3 of group "hccl_world_group" differs between ranks\n'
        "  ranks 0-4, 6, 7   HcomAllReduce  sum  float16[8,64]   model.py:31\n"
        "  rank 5            HcomAllReduce  sum  float16[6,64]   model.py:31"
    )


@pytest.mark.parametrize(
    ("other", "by_count", "by_shape"),
    [
        (call((64, 8)), True, False),
        (call((-1, 64)), True, True),
        (call((-1, 32)), True, False),
        (call(None, None), True, True),
        (call(None, "float32"), False, False),
    ],
)
def test_shapes_count_only_on_request_and_unknowns_match_anything(other, by_count, by_shape):
    assert (find_mismatch([call(), other], [0, 1], 1) is None) == by_count
    assert (find_mismatch([call(), other], [0, 1], 1, shapes=True) is None) == by_shape


def test_a_message_stays_short_when_every_rank_differs():
    lines = str(find_mismatch([call((rank,)) for rank in range(1024)], range(1024), 1)).splitlines()
    assert len(lines) == 34 and lines[-1] == "  ... and 992 more"


def test_a_transfer_pairs_by_ends_and_tag():
    send = call(method="send", dest=1, tag=7)
    assert are_paired(send, 0, call(method="receive", rank=1, source=0, tag=7), 1)
    assert not are_paired(send, 0, call(method="receive", rank=1, source=0, tag=8), 1)
    assert not are_paired(send, 0, call(method="receive", rank=1, source=2, tag=7), 1)
    assert not are_paired(send, 0, call(method="send", rank=1, dest=0, tag=7), 1)


def test_a_long_chain_is_a_deadlock_only_if_it_closes():
    waits = {rank: Wait(call(), (rank + 1, rank + 2)) for rank in range(3000)}
    assert not reaches_cycle(waits, 0)
    assert reaches_cycle(waits | {3000: Wait(call(), (2999,))}, 0)


def test_ranks_are_named_in_runs():
    assert name_ranks([9, 0, 1, 2, 4, 5]) == "ranks 0-2, 4, 5, 9"
