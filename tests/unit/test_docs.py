"""The manual stays short, and every link and mention of a page leads somewhere."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
MANUAL = sorted(CHECKOUT.glob("docs/**/*.md"))
FOLDERS = ("benchmarks", "chains", "docs", "examples", "kubeletdnat", "manifests", "scripts", "tests")


def files(*suffixes):
    found = [*CHECKOUT.iterdir(), *(path for folder in FOLDERS for path in (CHECKOUT / folder).rglob("*"))]
    return [path for path in found if path.is_file() and path.suffix in suffixes]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def leads_somewhere(target, anchor):
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_manual_has_at_most_14_pages_and_22000_words():
    assert 0 < len(MANUAL) <= 14
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 22_000


def test_the_readme_lists_each_page():
    listed = re.findall(
        r"^\| \[.*?\]\((docs/\S+)\)", prose(CHECKOUT / "README.md").partition("## Docs")[2], re.MULTILINE
    )
    assert sorted(CHECKOUT / path for path in listed) == MANUAL


def test_each_link_leads_to_a_file_and_its_heading():
    links = [
        (page, page.parent / (path or page.name), anchor)
        for page in files(".md")
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    ]
    assert len(links) > 100
    assert [link for link in links if not leads_somewhere(*link[1:])] == []


def test_each_page_that_a_comment_a_message_or_an_alert_names_exists():
    mentions = [
        (file, CHECKOUT / path, anchor)
        for file in files("", ".md", ".py", ".tpl", ".txt", ".yaml")
        for path, anchor in re.findall(r"\b(docs/[\w-]+\.md)#?([\w-]*)", file.read_text(errors="replace"))
    ]
    assert any(file.name == "alerts.yaml" and anchor for file, _, anchor in mentions)
    assert [mention for mention in mentions if not leads_somewhere(*mention[1:])] == []
