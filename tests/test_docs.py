"""The examples in the README and the docs run, and their assertions hold."""

import re
from pathlib import Path

import pytest

from tests.conftest import slow_but

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", slow_but(PAGES, ROOT / "README.md"), ids=lambda page: page.name)
def test_examples(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    assert "assert " in code
    exec(compile(code, page.name, "exec"), {})
