import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def test_the_examples_run_without_fairseq():
    """In a process of their own, as they register parts."""
    checks = "for check in testing.CHECKS: test_contract(check, testing.Case('gated_tiny', flags))"
    program = [
        "import sys; sys.modules['fairseq'] = None",
        *examples("extending.md"),
        "flags = {'decoder_connection': 'twice'}",
        checks,
        examples("python.md")[1],
    ]
    done = subprocess.run([sys.executable, "-c", "\n".join(program)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_map_lists_every_package():
    page = (ROOT / "docs" / "extending.md").read_text()
    packages = [path.parent.name for path in (ROOT / "fairseq_ext").glob("*/__init__.py")]
    assert packages and [name for name in packages if f"`{name}/`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
