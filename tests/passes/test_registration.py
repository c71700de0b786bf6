"""Registered passes: their stages, their files, their switches and their dumps."""

import json
import os
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import ge_builder
from ge_builder import passes
from ge_builder.error import GeError
from ge_builder.es import GraphBuilder
from ge_builder.es import all as op
from ge_builder.passes import FusionBasePass, PassStage, register_fusion_pass
from tests.support.graphs import graph_of, run

X = np.float32([[1, -2], [3, 4]])
PATH = "ASCEND_GE_PY_PASS_PATH"
DOUBLING = """
    from ge.passes.pattern import NodeIo
    from ge.passes import PassStage, PatternFusionPass, pattern, register_fusion_pass

    @register_fusion_pass(name="{}", stage=PassStage.BEFORE_INFER_SHAPE)
    class Doubling(PatternFusionPass):
        @pattern
        def neg(self, inputs):
            return -inputs[0]

        def replacement(self, inputs):
            from ge.es.math import Muls, Neg

            return Muls(Neg(inputs[0]), value=2.0)
"""


def plugin(path, name="Doubling"):
    """A pass that shows in the result each time that it runs."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(DOUBLING.format(name)))
    return str(path)


def noting(name, stage, seen):
    def note(self, graph, context):
        seen.append((context.get_pass_name(), list(graph.get_direct_nodes()[1].get_output_desc(0).shape)))

    return register_fusion_pass(name=name, stage=stage)(type(name, (FusionBasePass,), {"run": note}))


def test_passes_run_by_stage_and_name_once_for_each_type_that_is_fed(session):
    seen, builder = [], GraphBuilder()
    for name, stage in zip("dcbae", [*PassStage, PassStage.BEFORE_INFER_SHAPE], strict=True):
        noting(name, stage, seen)
    session.add_graph(0, builder.build_and_reset([-builder.create_input(0)]))
    for feed, fetch in ((X, None), (X, ["Neg_0"]), (X[0], None)):
        session.run_graph(0, [feed], fetch=fetch)
    assert seen == [(name, shape) for shape in ([2, 2], [2]) for name in "decba"]
    described = passes.get_registered_pass_dicts()[0]
    assert (described["pass_name"], described["stage"], described["kind"]) == ("d", "BeforeInferShape", "fusion_base")
    assert passes.get_registered_pass_by_descriptor_key(described["descriptor_key"]).class_name == "d"
    with pytest.raises(ValueError, match='"d" already exists'):
        noting("d", PassStage.AFTER_INFER_SHAPE, seen)


def test_the_path_lists_files_folders_and_packages(monkeypatch):
    for path, name in (("folder/a.py", "A"), ("folder/_skipped.py", "B"), ("folder/pack/__init__.py", "C")):
        plugin(path, name)
    monkeypatch.setenv(PATH, os.pathsep.join(["folder", plugin("one.py"), "", "folder/a.py"]))
    for _ in range(2):
        assert np.array_equal(run(graph_of(op.Neg, X), X)[0], -8 * X)
    assert np.array_equal(ge_builder.simulate([graph_of(op.Neg, X)], [[X]])[0][0].numpy(), -8 * X)
    assert "ge" not in sys.modules and callable(passes.pattern)
    monkeypatch.delenv(PATH)
    assert np.array_equal(run(graph_of(op.Neg, X), X)[0], -X)


@pytest.mark.parametrize(("entry", "message"), [("absent", "does not exist"), ("bad.py", "bad.py .*NameError")])
def test_a_bad_entry_of_the_path_is_named(entry, message, monkeypatch):
    Path("bad.py").write_text(textwrap.dedent(DOUBLING) + "oops")
    monkeypatch.setenv(PATH, entry)
    with pytest.raises(GeError, match=message):
        run(graph_of(op.Neg, X), X)
    assert passes.get_registered_passes() == []


def test_options_switch_passes_off(session, monkeypatch):
    monkeypatch.setenv(PATH, os.pathsep.join([plugin("a.py", "A"), plugin("b.py", "B")]))
    Path("switch.json").write_text(json.dumps({"Switch": {"GraphFusion": {"ALL": "off"}}}))
    file, listed = {"ge.fusionSwitchFile": "switch.json"}, {"ge.optimizationSwitch": "A:on"}
    for number, (options, factor) in enumerate([({}, -4), (file, -1), (file | listed, -2)]):
        session.add_graph(number, graph_of(op.Neg, X), options)
        assert np.array_equal(session.run_graph(number, [X])[0].numpy(), factor * X)


def test_the_dumps_show_the_graph_before_and_after(monkeypatch):
    monkeypatch.setenv(PATH, plugin("one.py"))
    monkeypatch.setenv("DUMP_GE_GRAPH", "2")
    with pytest.raises(GeError, match="a pass replaced it"):
        run(graph_of(op.Neg, X), X, fetch=["Neg_0"])
    dumps = {path.stem.rpartition("_")[2]: ge_builder.load(path) for path in sorted(Path().rglob("ge_proto*"))}
    found = {stage: "Muls" in [node.type for node in graph.get_all_nodes()] for stage, graph in dumps.items()}
    assert found == {"PreRunBegin": False, "RunCustomPassBeforeInfershape": True}


def test_a_board_gets_the_rewritten_graph_and_cann_does_not_see_the_path(cann, monkeypatch):
    from ge.ge_global import GeApi as Theirs

    seen, initialize, their_ge = [], Theirs.ge_initialize, sys.modules["ge"]
    monkeypatch.setattr(Theirs, "ge_initialize", lambda _, x: seen.append(os.environ.get(PATH)) or initialize(x))
    monkeypatch.setenv(PATH, plugin("one.py"))
    assert np.array_equal(run(graph_of(op.Neg, X), X)[0], -2 * X)
    assert (seen, os.environ[PATH], sys.modules["ge"]) == ([None], "one.py", their_ge)
