"""The ranks of a precheck, as one of them sees the others."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from ge_builder.comm import Communicator


class Peers:
    def __init__(self, world: Communicator) -> None:
        self.world = world
        self.rank = world.rank

    def share(self, value: Any) -> list[Any]:
        """Every rank's JSON `value`, in rank order."""
        data = np.frombuffer(json.dumps(value).encode(), np.uint8)
        sizes = self.world.all_gather(np.array([data.size], np.int64))
        joined = self.world.all_gather_v(data, sizes.tolist())
        return [json.loads(part.tobytes()) for part in np.split(joined, np.cumsum(sizes)[:-1])]
