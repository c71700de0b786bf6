"""How the ranks' output reaches the launcher's."""

import fcntl
import os
import pty
import select
import signal
import struct
import termios
from collections import Counter
from pathlib import Path

import pytest

from ge_builder.cluster import untag_stdout
from tests.support.jobs import launched, wait_until
from tests.support.processes import cli, script

STEPS = """
import os, sys, time
rank = int(os.environ["RANK"])
def after(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


def stepwise(text):
    path = script(text)
    path.write_text(STEPS + path.read_text())
    return path


def read_until(fd, ending):
    seen = b""
    while not seen.endswith(ending):
        assert select.select([fd], [], [], 60)[0], seen
        seen += (data := os.read(fd, 4096))
        assert data, seen
    return seen


def test_lines_of_any_length_are_tagged_and_never_torn():
    program = stepwise("""
        for size in [0, 1, 4095, 65536, 3_000_000, *range(300)]:
            line = str(rank).encode() * size + b"\\xff\\n"
            stream = 1 + size % 2
            os.write(stream, line[: size // 2])
            os.sched_yield()
            os.write(stream, line[size // 2 :])
        os.write(1, b"no newline")
    """)
    with open("out", "wb") as out, launched("-n", 3, program, stdout=out, stderr=out) as job:
        assert job.wait(120) == 0
    sizes = [0, 1, 4095, 65536, 3_000_000, *range(300)]
    expected = [b"[rank %d] %s\xff\n" % (rank, b"%d" % rank * size) for rank in range(3) for size in sizes]
    expected += [b"[rank %d] no newline\n" % rank for rank in range(3)]
    assert Counter(Path("out").read_bytes().splitlines(keepends=True)) == Counter(expected)


def test_a_slow_line_holds_nobody_up_and_python_does_not_buffer(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    program = stepwise("""
        if rank == 0:
            print("half", end="")
            open("begun", "w")
        else:
            after("begun")
            print("whole")
        after("seen")
        if rank == 0:
            print(" and half\\r50%\\r")
    """)
    with launched("-n", 2, program) as job:
        assert read_until(job.stdout.fileno(), b"\n") == b"[rank 1] whole\n"
        Path("seen").touch()
        assert job.communicate(timeout=60) == (b"[rank 0] half and half\r[rank 0] 50%\r\n", b"")


@pytest.mark.parametrize(("columns", "giving_way"), [(80, b"\r\x1b[K"), (10, b"\r\n")])
def test_a_terminal_shows_a_line_as_it_grows(columns, giving_way):
    program = stepwise("""
        if rank == 0:
            print("10%", end="\\r")
            after("1")
            print("20%", end="")
            after("3")
            print(" done")
        else:
            after("2")
            print("news", file=sys.stderr)
    """)
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    shown = [b"[rank 0] 10%\r", b"[rank 0] 20%", giving_way + b"[rank 1] news\r\n[rank 0] 20%", b" done\r\n"]
    with open(screen), open(terminal), launched("-n", 2, program, stdout=terminal, stderr=terminal) as job:
        for step, text in enumerate(shown, 1):
            assert read_until(screen, text[-4:]) == text
            Path(str(step)).touch()
        assert job.wait(60) == 0


def test_one_process_has_the_launchers_own_streams():
    program = script("import os, sys; print(os.isatty(0), end='\\r'); sys.exit(3)")
    screen, terminal = pty.openpty()
    with open(screen), open(terminal), launched(program, stdin=terminal) as job:
        assert job.communicate(timeout=60) == (b"True\r", b"ge-builder run: rank 0 exited with status 3\n")
        assert job.returncode == 3


@pytest.mark.parametrize("by_option", [True, False])
def test_one_rank_can_have_stdout_to_itself(by_option):
    program = stepwise(f"""
        if rank == 1:
            if not {by_option}:
                from ge_builder.cluster import untag_stdout
                untag_stdout()
            print("token", end="")
        after("seen")
        print('\\n{{"ids": []}}' if rank else "chatter")
    """)
    with launched("-n", 2, *["--untagged", 1] * by_option, program) as job:
        assert read_until(job.stdout.fileno(), b"token") == b"token"
        Path("seen").touch()
        assert job.communicate(timeout=60) == (b'\n{"ids": []}\n', b"[rank 0] chatter\n")


def test_asking_for_stdout_without_a_launcher_does_nothing(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    untag_stdout()
    assert os.listdir() == []


def test_each_rank_has_a_log():
    done = cli(
        "run", "-n", 2, "--log-dir", "a/logs", "sh", "-c", "echo out {rank}; echo err >&2; exit {rank}", status=1
    )
    assert sorted(done.stdout.splitlines()) == ["[rank 0] out 0", "[rank 1] out 1"]
    for rank in (0, 1):
        assert sorted(Path(f"a/logs/rank_{rank}.log").read_text().splitlines()) == ["err", f"out {rank}"]
    assert "a/logs/rank_1.log" in done.stderr


def test_the_job_ends_when_its_reader_does():
    with launched("-n", 2, "yes") as job:
        job.stdout.readline()
        job.stdout.close()
        assert (job.wait(60), job.stderr.read()) == (128 + signal.SIGPIPE, b"")


def test_a_full_disk_is_named():
    with open("/dev/full", "wb") as full, launched("-n", 2, "yes", stdout=full) as job:
        assert job.wait(60) == 1
        assert b"No space left on device" in job.stderr.read()


def test_a_reader_that_stalls_does_not_keep_the_job_alive():
    with launched("-n", 2, "yes") as job:
        pending = bytearray(4)
        wait_until(lambda: fcntl.ioctl(job.stdout, termios.FIONREAD, pending) or struct.unpack("i", pending)[0] > 30000)
        job.terminate()
        assert job.wait(30) == 128 + signal.SIGTERM
