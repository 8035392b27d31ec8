"""What the pages point to exists."""

import re

import pytest

from tests.helpers.pages import PAGES, ROOT, prose
from vllm_kimi_plugin import settings
from vllm_kimi_plugin.cli.main import _COMMANDS

each_page = pytest.mark.parametrize("page", PAGES)


def anchors(text):
    headings = re.findall(r"^#+ (.*)", prose(text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", prose(PAGES[page])):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
            broken.append(link)
    assert broken == []


@each_page
def test_source_files(page):
    folders = ("vllm_kimi_plugin", "overlays", "tests", "benchmarks")
    files = [f"/{path.relative_to(ROOT)}" for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", prose(PAGES[page]))
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_every_variable_is_in_the_settings_and_no_other_anywhere():
    assert [name for name in settings.VARIABLES if f"| `{name}` |" not in PAGES["docs/settings.md"]] == []
    named = set(re.findall(r"VLLM_KIMI_[A-Z_]+", "".join(PAGES.values())))
    assert named - {*settings.VARIABLES, "VLLM_KIMI_RESOLVED"} == set()


def test_the_readme_leads_to_every_page_and_command():
    readme, index = PAGES["README.md"], PAGES["docs/dev/README.md"].replace("](", "](docs/dev/")
    assert [page for page in PAGES if page != "README.md" and f"]({page})" not in readme + index] == []
    assert [command for command in _COMMANDS if f"`{command}`" not in readme] == []


def test_the_operators_pages_have_at_most_9000_words():
    pages = [text for page, text in PAGES.items() if not page.startswith(("docs/dev/", "CONTRIBUTING"))]
    assert len(" ".join(pages).split()) <= 9000
