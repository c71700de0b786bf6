"""The cross-rank check, from graphs to its report."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from ge_builder._text import first_few
from ge_builder.analysis.cross_rank.files import FileSet
from ge_builder.analysis.cross_rank.play import Play
from ge_builder.analysis.cross_rank.report import Findings, Report
from ge_builder.analysis.cross_rank.sites import Sites
from ge_builder.analysis.cross_rank.steps import Signer
from ge_builder.analysis.cross_rank.sums import check_sums
from ge_builder.analysis.cross_rank.unknown import compare_unknown_calls
from ge_builder.error import GeError
from ge_builder.exchange.layout import Members, members_of
from ge_builder.exchange.signature import TRANSFERS, WORLD_GROUP
from ge_builder.exchange.wording import name_ranks, tabulate
from ge_builder.formats.variables import share_variable_types
from ge_builder.ir import Graph, Value
from ge_builder.ir.graph import with_ancestors
from ge_builder.ops.inference.infer import infer_graph


def check_graphs(graphs: Sequence[Graph], groups: Mapping[str, Sequence[int]] | None, *, sums: bool = False) -> Report:
    """Check one graph per rank. Without `groups`, a sub-group holds the ranks that use it, in ascending order.

    With `sums`, ranks whose calls match are also searched for reductions that are missing or surplus.
    """
    findings = Findings()
    members = dict(members_of(groups, len(graphs)))
    sites = _read(graphs, findings)
    if sites is None:
        return Report(findings.all(), len(graphs), 0)
    assumed = _assume_groups(sites, members, findings) if groups is None else {}
    members |= {name: ranks for name, ranks in assumed.items() if ranks}
    compare_unknown_calls(sites, members, assumed, findings)
    signer = Signer(members, assumed, findings)
    steps = []
    for rank, own in enumerate(sites):
        if resized := _with_group_sizes(graphs[rank], own, members):
            own = resized
        steps.append(list(signer.steps(rank, [x for x in own.calls if assumed.get(x.op.group) != ()])))
    play = Play(steps, members, findings)
    play.run()
    if sums and len(graphs) > 1 and all(x.severity != "error" for x in findings.all()):
        check_sums(graphs, sites, members, findings)
    return Report(findings.all(), len(graphs), play.matched)


def groups_in_use(graphs: Sequence[Graph], groups: Mapping[str, Sequence[int]] | None) -> Members:
    """Every group's members, as `check_graphs` takes them."""
    members = dict(members_of(groups, len(graphs)))
    if groups is not None or all(
        node.attrs.get("group", WORLD_GROUP) == WORLD_GROUP and "group_ep" not in node.attrs
        for x in graphs
        for node in x.nodes
    ):
        return members
    return {**members, **_assume_groups([Sites(graph) for graph in graphs], members, Findings())}


def check_sets(sets: Sequence[FileSet], groups: Mapping[str, Sequence[int]] | None) -> list[Report]:
    """A report for each set. One rank's graphs are taken to share their variables, as those of a session do."""
    for own in itertools.zip_longest(*(found.files for found in sets)):
        share_variable_types([file.graph for file in own if file])
    return [_check_files(found, groups) for found in sets]


def _check_files(found: FileSet, groups: Mapping[str, Sequence[int]] | None) -> Report:
    graphs = [file.graph for file in found.files if file]
    missing = [rank for rank, file in enumerate(found.files) if not file]
    findings = Findings()
    if missing:
        if any(Sites(graph).operators for graph in graphs):
            findings.add("invalid", f"no file of this graph was found for {name_ranks(missing)}", missing)
        return Report(findings.all(), len(found.files), 0)
    if len(graphs) == 1 and Sites(graphs[0]).operators:
        findings.add("not_compared", "the ranks, as there is only one file; give each rank's", [0])
    report = check_graphs(graphs, groups, sums=True)
    for rank, graph in enumerate(graphs if report.not_compared else ()):
        if names := _untyped_variables(graph):
            more = f" and {len(names) - 1} more" * (len(names) > 1)
            text = f'no file gives the type of variable "{names[0]}"{more}; check the init graph along with this one'
            findings.add_on(rank, "not_compared", text)
    if found.by_position and not report.ok and 1 < len({graph.name for graph in graphs}) < len(graphs):
        text = "each file was taken for one rank, though the graphs' names differ; if a rank has several, give folders"
        findings.add("not_compared", text, range(len(graphs)))
    # These come first, because they explain the others, of which only some are shown.
    return Report((*findings.all(), *report.findings), report.world_size, report.matched)


def _untyped_variables(graph: Graph) -> list[str]:
    """The names of the variables without a type that lead to a call without one."""

    def is_open(values: Sequence[Value | None]) -> bool:
        return any(value and not (value.type.typed and value.type.ranked) for value in values)

    before = with_ancestors(site.op.node for site in Sites(graph).calls if is_open(site.op.node.inputs))
    return [x.name for x in graph.all_nodes() if x in before and x.is_variable and is_open(x.outputs)]


def _read(graphs: Sequence[Graph], findings: Findings) -> list[Sites] | None:
    """Each rank's calls, or None if some can't be read: the gap would make the other ranks' look unmatched."""
    read = {graph: _read_one(graph) for graph in dict.fromkeys(graphs)}
    sites = [read[graph] for graph in graphs]
    for rank, own in enumerate(sites):
        for text in own.invalid:
            findings.add_on(rank, "invalid", text)
        for text in own.skipped:
            findings.add_on(rank, "not_compared", text)
        if own.unreadable:
            names = first_few((node.name for node in own.unreadable), 3)
            text = (
                f"{names}: the group and other attributes are missing, as in GE's ge_onnx dumps, so no call was "
                "matched; check the ge_proto dumps or the .air files"
            )
            findings.add_on(rank, "not_compared", text)
    if any(own.unreadable for own in sites):
        _compare_order(sites, findings)
    return None if any(own.unreadable or own.invalid for own in sites) else sites


def _read_one(graph: Graph) -> Sites:
    try:
        if not graph.inferred:
            infer_graph(graph, strict=not graph.cannot_run)
    except GeError as error:
        sites = Sites(Graph(graph.name))
        sites.invalid.append(str(error))
        return sites
    return Sites(graph)


def _compare_order(sites: Sequence[Sites], findings: Findings) -> None:
    """Compare the order of the ranks' operators, which is all that a dump without attributes shows."""
    orders = [[name for name in own.operators if name not in ("HcomSend", "HcomReceive")] for own in sites]
    for number, names in enumerate(itertools.zip_longest(*orders, fillvalue="(no call)"), 1):
        sides: dict[str, list[int]] = {}
        for rank, name in enumerate(names):
            sides.setdefault(name, []).append(rank)
        if len(sides) > 1:
            rows = [(name_ranks(who), [name], "") for name, who in sorted(sides.items(), key=lambda x: -len(x[1]))]
            text = f"the ranks' collective {number} differs in its operator, which hangs if they share the group"
            findings.add("order", f"{text}\n{tabulate(rows)}", range(len(sites)))
            return


def _assume_groups(sites: Sequence[Sites], known: Members, findings: Findings) -> Members:
    """Take each group that was not given to hold the ranks that use it, or none if its transfers name more ranks."""
    users: dict[str, dict[int, None]] = {}
    collective: set[str] = set()
    for rank, own in enumerate(sites):
        for site in own.calls:
            if site.op.group not in known:
                users.setdefault(site.op.group, {})[rank] = None
                if site.op.method not in TRANSFERS:
                    collective.add(site.op.group)
    assumed = {name: tuple(ranks) for name, ranks in users.items()}
    for own in sites:
        for op in (site.op for site in own.calls if site.op.group in users and site.op.group not in collective):
            if (op.dest_rank if op.method == "send" else op.src_rank) >= len(users[op.group]):
                assumed[op.group] = ()
    for name, ranks in assumed.items():
        taken = f"they are taken to be its users, {name_ranks(ranks)}" if ranks else "its transfers were not paired"
        findings.add("not_compared", f'the members of group "{name}" were not given, so {taken}', users[name], name)
    return assumed


def _with_group_sizes(graph: Graph, sites: Sites, groups: Members) -> Sites | None:
    """The calls again, with the shapes that follow once each open `rank_size` is its group's size."""
    if not any(
        site.op.node.attrs.get("rank_size", 0) == 0 and "rank_size" in site.op.proto.attr for site in sites.calls
    ):
        return None
    graph = graph.copy()
    state_group_sizes(graph, groups)
    infer_graph(graph, strict=False)
    return Sites(graph)


def state_group_sizes(graph: Graph, groups: Members) -> None:
    """Set each `rank_size` that was left open."""
    for node in graph.all_nodes():
        if "rank_size" in node.proto.attr and not node.attrs.get("rank_size") and node.attrs.get("group") in groups:
            node.attrs["rank_size"] = len(groups[node.attrs["group"]])
