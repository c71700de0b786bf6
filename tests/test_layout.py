"""`import-linter` leaves out imports that are only for types; in `comm` and `cluster` even those make no circle."""

import grimp


def test_not_even_types_are_imported_in_a_circle():
    graph = grimp.build_graph("ge_builder", cache_dir=None)
    for package in ("ge_builder.comm", "ge_builder.cluster"):
        folders = [name for name in (package, *graph.find_descendants(package)) if graph.find_children(name)]
        assert {folder: found for folder in folders if (found := graph.nominate_cycle_breakers(folder))} == {}
