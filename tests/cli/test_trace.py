import json
import re
from collections import Counter
from pathlib import Path

from tests.support.processes import cli, script

JOB = """
    import os, sys, time
    import numpy as np
    from ge.es.all import *
    from ge.ge_global import GeApi
    from ge.session import Session
    from ge_builder import comm, name_scope

    rank = int(os.environ["RANK_ID"])
    builder = GraphBuilder()
    with name_scope("layers.0"):
        total = HcomAllReduce(-Relu(builder.create_input(0)), reduction="sum", group="hccl_world_group")
    GeApi.ge_initialize({"ge.exec.rankTableFile": os.environ["RANK_TABLE_FILE"], "ge.exec.rankId": str(rank)})
    session = Session()
    session.add_graph(0, builder.build_and_reset([total]))
    session.run_graph(0, [np.ones(4, np.float32)])
    comm.world().barrier()
    time.sleep(rank)
    session.run_graph(0, [np.ones(4, np.float32)])
    comm.world().barrier()
    sys.exit(int(sys.argv[1]))
"""


def spans(**wanted):
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    return [event for event in events if event["ph"] == "X" and wanted.items() <= event.items()]


def test_a_late_rank_shows_as_the_others_waiting():
    errors = cli("run", "-n", 2, "--trace", "trace.json", script(JOB), 0).stderr
    for rank in range(2):
        assert [span["name"] for span in spans(pid=rank, cat="compute")] == ["Relu_0 to Neg_1 (layers.0)"] * 2
        assert [span["name"] for span in spans(pid=rank, cat="transfer")] == ["HcomAllReduce_2 (layers.0)"] * 2
    wait, late = spans(pid=0, cat="waiting")[-1], spans(pid=1, cat="compute")[-1]
    assert wait["ts"] < late["ts"] < wait["ts"] + wait["dur"]
    assert "script.py" in wait["args"]["nodes"][0]
    assert float(re.search(r"rank 0: compute \S+ transfer \S+ waiting (\S+)%", errors)[1]) > 50


def test_a_failed_job_keeps_its_trace_and_a_bad_path_starts_nothing():
    cli("run", "--trace", "trace.json", script(JOB), 3, status=3)
    assert len(spans(cat="compute")) == 2
    done = cli("run", "--trace", "trace.json/inside", script("print('ran')"), status=1)
    assert (done.stdout, "trace.json" in done.stderr) == ("", True)


def test_waiting_for_a_rank_that_loads_its_weights_is_preparation():
    job = """
        import os, time
        import numpy as np
        from ge.es.all import *
        from ge.ge_global import GeApi
        from ge.session import Session

        def load():
            time.sleep(0.6 * int(os.environ["RANK_ID"]))
            return np.ones(4, np.float32)

        builder = GraphBuilder()
        weight = builder.create_variable(0, "w", shape=[4], data_type=DataType.DT_FLOAT, value=load)
        total = HcomAllReduce(weight, reduction="sum", group="hccl_world_group")
        env = os.environ
        GeApi.ge_initialize({"ge.exec.rankTableFile": env["RANK_TABLE_FILE"], "ge.exec.rankId": env["RANK_ID"]})
        session = Session()
        session.add_graph(0, builder.build_and_reset([total]))
        session.run_graph(0, [])
    """
    cli("run", "-n", 2, "--trace", "trace.json", script(job))
    (loading,) = spans(pid=1, name="load variables")
    middle = loading["ts"] + loading["dur"] / 2
    assert not [span for span in spans(pid=0, cat="waiting") if span["ts"] < middle < span["ts"] + span["dur"]]
    assert spans(pid=0, cat="prepare", name="waiting for a rank to prepare: HcomAllReduce_0")


def test_each_thread_of_each_process_has_a_whole_track_even_with_no_rank_table():
    job = """
        import threading
        import numpy as np
        from ge.es.all import *
        from ge.ge_global import GeApi
        from ge.session import Session

        def work():
            builder, session = GraphBuilder(), Session()
            session.add_graph(0, builder.build_and_reset([Relu(builder.create_input(0))]))
            for _ in range(50):
                session.run_graph(0, [np.ones(4, np.float32)])

        GeApi.ge_initialize({"ge.exec.deviceId": "0"})
        thread = threading.Thread(target=work)
        thread.start()
        work()
        thread.join()
    """
    cli("run", "-n", 2, "--trace", "trace.json", script(job))
    tracks = Counter((span["pid"], span["tid"]) for span in spans(cat="compute"))
    assert sorted((rank, count) for (rank, _), count in tracks.items()) == [(0, 50), (0, 50), (1, 50), (1, 50)]
