"""Tell a job's first failure from the failures that it caused."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass, field

from ge_builder.cluster._output import Stream

_VICTIM = re.compile(rb"\bPeerLost\b|gloo.*Connection (?:closed|reset) by peer")
_TRACEBACK = b"Traceback (most recent call last)"


@dataclass
class RankProcess:
    """What the launcher knows of one rank's process."""

    rank: int
    stdout: Stream | None = None
    stderr: Stream | None = None
    """None where the rank writes straight to the launcher's own."""
    log: str = ""
    pid: int | None = None
    status: int | None = None
    """Negative for a signal."""
    ended_at: float = field(default=float("inf"))
    stopped: bool = False
    """Whether it was still running when the launcher stopped the job."""
    lost_a_peer: bool = False

    @property
    def failed(self) -> bool:
        return bool(self.status) and not self.stopped

    @property
    def _last_output(self) -> bytes:
        return b"\n".join(stream.tail for stream in (self.stdout, self.stderr) if stream is not None)

    @property
    def victim(self) -> bool:
        return self.lost_a_peer or bool(_VICTIM.search(self._last_output))

    @property
    def raised(self) -> bool:
        return _TRACEBACK in self._last_output

    @property
    def timed_out(self) -> bool:
        return b"CommTimeout: " in self._last_output

    @property
    def ending(self) -> str:
        if self.stopped or self.status is None:
            return "had raised an exception, and was still running when the job was stopped"
        if self.status >= 0:
            return f"exited with status {self.status}"
        hint = ", which the kernel also sends when memory runs out" if self.status == -signal.SIGKILL else ""
        return f"was killed by {signal_name(-self.status)}{hint}"


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def summarize(ranks: list[RankProcess], world_size: int) -> tuple[int, str]:
    """The launcher's exit status and its summary, once this host's ranks have ended."""
    failed = sorted((rank for rank in ranks if rank.failed), key=lambda rank: rank.ended_at)
    if not failed:
        return 0, ""
    causes = [rank for rank in failed if not rank.victim]
    causes += [rank for rank in ranks if rank.stopped and rank.raised and not rank.victim]
    first = (causes or failed)[0]
    status = (first if first.failed else failed[0]).status or 1
    if world_size == 1:
        lines = [f"rank {first.rank} {first.ending}"]
    else:
        lines = [f"rank {first.rank} failed first: it {first.ending}", *_last_lines(first)]
        lines += _others([rank for rank in ranks if rank is not first])
        if not causes and len(ranks) < world_size:
            lines.append("  the ranks here only lost a peer; look for the cause on the other hosts too")
        elif first.timed_out and len(ranks) < world_size:
            lines.append("  it gave up waiting for other ranks; look for the cause on the other hosts too")
    if first.log:
        lines.append(f"  its whole output is in {first.log}")
    return (status if status > 0 else 128 - status), "\n".join(lines)


def _last_lines(process: RankProcess) -> list[str]:
    lines = []
    for name, stream, most in (("stdout", process.stdout, 5), ("stderr", process.stderr, None)):
        if stream is not None and (last := stream.last_lines()):
            lines.append(f"  its last lines on {name}:")
            lines += [f"    {_shortened(line)}" for line in (last[-most:] if most else last)]
    return lines


def _shortened(line: str) -> str:
    return line if len(line) <= 500 else f"{line[:350]} ... {line[-140:]}"


def _others(ranks: list[RankProcess]) -> list[str]:
    by_fate: dict[str, list[int]] = {}
    for process in sorted(ranks, key=lambda rank: rank.ended_at):
        if process.stopped:
            fate = "stopped by the launcher"
        else:
            fate = process.ending + (" after losing a peer" if process.failed and process.victim else "")
        by_fate.setdefault(fate, []).append(process.rank)
    return [f"  rank{'s' * (len(ids) > 1)} {', '.join(map(str, sorted(ids)))}: {fate}" for fate, ids in by_fate.items()]
