"""What a notebook shows, as the standard library's HTML parser reads it."""

from html.parser import HTMLParser

import numpy as np

import ge_builder
from ge_builder.es import all as op
from tests.support.graphs import graph_of
from tests.support.stacks import stack

NAME = "<i>a&amp;b</i>'\""


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(shown._repr_html_())
        assert "i" not in self.tags

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_a_graph_shows_its_summary_and_its_layers_once():
    page = Page(stack(size=2, name=NAME))
    assert f"{NAME}.0-29: 30 times like {NAME}.0" in page.text and page.text.count("= Relu(") == 1
    assert "x: float16[4,16]" in page.text and "caches3840 bytes" in page.text and "details" in page.tags


def test_a_graph_that_an_edit_left_with_a_cycle_still_shows():
    graph = stack(2)
    graph.add_control_edge(graph.find_node_by_name("Relu_6"), graph.find_node_by_name("Mul_2"))
    assert "has a cycle" in Page(graph).text


def test_a_report_shows_its_findings():
    def rank(reduction):
        return graph_of(lambda x: op.HcomAllReduce(x, reduction=reduction, group=NAME), np.ones(4, np.float32))

    report = ge_builder.check([rank("sum"), rank("max")], groups={NAME: [0, 1]})
    page = Page(report)
    assert NAME in report.errors[0].message and report.errors[0].message in page.text and "1 error" in page.text


def test_a_proof_shows_its_verdict_and_the_operands():
    one, right, wrong = (
        stack(1),
        *([stack(1, rank=k, size=2, unsummed=x, name=NAME) for k in (0, 1)] for x in ([], [0])),
    )
    assert Page(ge_builder.prove(one, right)).text.startswith("proved: the 2 ranks")
    proof = ge_builder.prove(one, wrong)
    page = Page(proof)
    assert page.text.startswith("refuted:") and NAME in page.text and proof.node.operands[0].holds in page.text


def test_a_partition_shows_all_of_its_plan():
    ranks = ge_builder.partition(stack(2, name=NAME), 2, pins={"0.up": 1, "1.up": 1})
    page = Page(ranks)
    assert f"{NAME}.0-1.mlp" in page.text and "table" in page.tags
    assert "".join(page.text.split()) == "".join(str(ranks).split())
