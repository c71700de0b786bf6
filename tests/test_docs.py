"""Run the code in the docs, page by page, in one folder and from top to bottom.

The `python` blocks of a page share one interpreter. A block after `<!-- file: NAME -->` is saved under that name. A
`bash` block must exit 0. Commands that need boards, other hosts or an installation are fenced as `console`.
"""

import re
import sys
from pathlib import Path

import pytest

from tests.support.environment import ROOT
from tests.support.processes import execute

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^(?:<!-- file: (\S+) -->\n+)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def program_of(page):
    steps = []
    for name, language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if name:
            steps.append(f"__import__('pathlib').Path({name!r}).write_text({code!r}, encoding='utf-8')")
        elif language == "python":
            steps.append(code)
        elif language == "bash":
            steps.append(f"__import__('subprocess').run(['bash', '-euo', 'pipefail', '-c', {code!r}], check=True)")
    return "\n".join(steps)


# Each of these pages' processes imports torch.
SLOW_PAGES = {"README.md", "README.zh.md", "importing.md", "lightning.md", "torch-backend.md"}
RUNNABLE = [
    pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in SLOW_PAGES))
    for page in PAGES
    if program_of(page)
]


@pytest.mark.parametrize("page", RUNNABLE)
def test_the_code_runs(page):
    for folder in ("samples", "rank_table"):
        Path(folder).symlink_to(ROOT / folder)
    Path("page.py").write_text(program_of(page), encoding="utf-8")
    execute(sys.executable, "page.py", timeout=240)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", re.sub(r"`[^`\n]*`", "", prose))
    assert [target for target in targets if not (page.parent / target).exists()] == []
