"""The line that messages give for a call."""

import sys
from concurrent.futures import ThreadPoolExecutor

from ge_builder._source import user_source
from tests.support.processes import execute


def test_a_call_has_the_users_line():
    assert str(user_source()) == f"test_source.py:{sys._getframe().f_lineno}"


def test_a_call_straight_from_a_thread_pool_or_runpy_has_none():
    with ThreadPoolExecutor(1) as pool:
        assert str(pool.submit(user_source).result()) == "an unknown line"
    code = "import runpy, ge_builder._source as s; "
    code += "runpy._run_code(compile('print(f())', s._PACKAGE + 'main.py', 'exec'), {'f': s.user_source})"
    assert execute(sys.executable, "-c", code).stdout == "an unknown line\n"
