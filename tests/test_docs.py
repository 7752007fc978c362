"""Every Python snippet of the README and the manual runs, and every link between their pages leads somewhere."""

import contextlib
import doctest
import re
import runpy
from pathlib import Path

import pytest
import torch

from cutekit import sim

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path, monkeypatch):
    """A page's snippets run as one script, on the GPU or else in the simulator. Those with prompts are doctests."""
    script, text = tmp_path / "page.py", "\n".join(snippets(page))
    monkeypatch.chdir(tmp_path)
    script.write_text("\n".join(x for x in snippets(page) if not x.startswith(">>>")), "utf-8")
    with sim.emulate("sm_90a") if "cuda" in text and not torch.cuda.is_available() else contextlib.nullcontext():
        names = runpy.run_path(str(script))
        prompts = "\n".join(x for x in snippets(page) if x.startswith(">>>"))
        examples = doctest.DocTestParser().get_doctest(prompts, names, page.name, None, 0)
        assert (
            not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE).run(examples).failed
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], anchor
