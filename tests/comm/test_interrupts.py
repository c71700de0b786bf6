"""An interrupt that a rank catches, wherever it lands, never pairs the rank's next call with its peer's last one."""

import pytest

SWEEP = """
    import gc, itertools
    from ge_builder.es import GraphBuilder, all as ops
    from ge_builder.ge_global import GeApi
    from ge_builder.graph import DataType
    from ge_builder.session import Session

    def interrupt_at(point, within, error):
        "Raise at the start or the end of one function call, as a signal's handler can, once `within` has begun."
        events, begun = itertools.count(), False
        def hook(frame, event, _):
            nonlocal begun
            begun = begun or (frame.f_code.co_name == within and (within == "run_graph" or event != "call"))
            if begun and next(events) == point:
                raise error
        sys.setprofile(hook)

    def joined():
        GeApi.ge_initialize({"ge.exec.rankTableFile": "table.json", "ge.exec.rankId": str(rank)})
        if WITHIN == "_call":
            return lambda x: world().all_reduce(x)[0]
        builder, session = GraphBuilder(), Session()
        y = builder.create_input(0, data_type=DataType.DT_INT32, shape=[1])
        y = ops.HcomAllReduce(y + 0, reduction="sum", group="hccl_world_group")
        session.add_graph(0, builder.build_and_reset([y]))
        return lambda x: session.run_graph(0, [x])[0].numpy()[0]

    gc.disable()  # an exception in a destructor is ignored
    caught = 0
    for point in POINTS:
        run = joined()
        try:
            for turn in range(5):
                x = np.int32([turn])
                try:
                    if (rank, turn) == (1, 2):
                        is_alarm = point % 2 and WITHIN == "run_graph"
                        interrupt_at(point, WITHIN, TimeoutError if is_alarm else KeyboardInterrupt)
                    total = run(x)
                    sys.setprofile(None)
                except CommError:
                    raise
                except (KeyboardInterrupt, TimeoutError, GeError):
                    caught += 1
                    continue
                assert total == 2 * turn, (point, turn, total)
        except CommError:
            pass
        world().close(), GeApi.ge_finalize()
    print(caught)
"""


@pytest.mark.parametrize(
    ("within", "points"),
    [
        ("run_graph", range(0, 90, 7)),
        ("_call", range(6)),
        pytest.param("run_graph", range(130), marks=pytest.mark.slow),
    ],
    ids=["graphs", "arrays", "every point of a run"],
)
def test_no_later_call_gives_a_wrong_sum(jobs, within, points):
    ranks = jobs.run(SWEEP.replace("WITHIN", repr(within)).replace("POINTS", repr(points)), 2, HCCL_CONNECT_TIMEOUT=30)
    assert int(ranks[0].ends()) == 0 and int(ranks[1].ends()) > len(points) / 2
