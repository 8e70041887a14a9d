"""The manual's index and links."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INDEX = ROOT / "docs" / "README.md"
PAGES = sorted(INDEX.parent.glob("*.md"))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def relative_links(page):
    """Yield the file and the anchor of each."""
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """Return those that GitHub makes from the headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_index_lists_every_page():
    assert set(PAGES) - {path for path, _ in relative_links(INDEX)} == {INDEX}


def test_every_relative_link_resolves():
    broken = [
        f"{page.relative_to(ROOT)} links to {path.name}#{anchor}"
        for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *PAGES)
        for path, anchor in relative_links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []
