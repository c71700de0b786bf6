import numpy as np

from tests.support.shardings import Rank

STYLES = {}


def style(*mistakes, sizes=(2, 3, 4), **options):
    """A mistake is a name, or "name: kind". `options` go to `prove`."""

    def register(function):
        STYLES[function.__name__] = function, dict(x.partition(": ")[::2] for x in mistakes), sizes, options
        return function

    return register


def graphs(name, size, mistake="", dtype=np.float32):
    """The one-rank graph, the ranks' graphs and the options."""
    function, _, _, options = STYLES[name]

    def build(rank, size):
        p = Rank(rank, size, mistake, dtype)
        outputs = function(p)
        return p.b.build_and_reset(outputs if isinstance(outputs, list) else [outputs])

    return build(0, 1), [build(rank, size) for rank in range(size)], options
