import doctest
import re
from pathlib import Path

import pytest

import gpuclust

ROOT = Path(__file__).parents[2]
PAGES = [
    str(page.relative_to(ROOT))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("name", gpuclust.__all__)
def test_docstring_examples(name):
    (example,) = (test for test in doctest.DocTestFinder().find(getattr(gpuclust, name)) if test.examples)
    example.globs[name] = getattr(gpuclust, name)
    assert doctest.DocTestRunner().run(example).failed == 0


@pytest.mark.parametrize("page", PAGES)
def test_manual_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    for block in blocks:
        exec(block, {})
