"""Every link in the manual, and every page that the source names, leads somewhere."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_links_between_pages():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((\S+?)\)", prose(page))]
    local = [(page, link) for page, link in links if "://" not in link]
    assert len(local) > 100
    assert [(page.name, link) for page, link in local if not leads_somewhere(page, link)] == []


def test_pages_that_the_source_names():
    files = [
        path for top in ("pagedkv", "bench", "examples") for path in (ROOT / top).rglob("*.py")
    ]
    source = "".join(path.read_text(encoding="utf-8") for path in files)
    named = set(re.findall(r"docs/[\w-]+\.md", source))
    assert named
    assert {name for name in named if not (ROOT / name).exists()} == set()
