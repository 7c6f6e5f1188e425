"""The manual's links lead somewhere, and the files that it names exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))
every_page = pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)


def prose(page):
    """Without code blocks, where `#` starts a comment and not a heading."""
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub spells them: lower case, no punctuation, hyphens for spaces."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    """(file, anchor) for each link or image that stays in the repository."""
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@every_page
def test_relative_links_and_anchors_resolve(page):
    for target, anchor in relative_links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@every_page
def test_python_files_that_a_page_names_exist(page):
    names = re.findall(r"[\w/]+\.py\b", page.read_text(encoding="utf-8"))
    folders = (ROOT, ROOT / "modules" / "loragraft")
    assert [name for name in names if not any((folder / name).exists() for folder in folders)] == []


def test_the_readme_leads_to_every_page():
    linked = {target for target, _ in relative_links(README)}
    assert [page.name for page in PAGES if page.resolve() not in linked] == []
