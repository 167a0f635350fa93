"""Whatever the docs point to exists, and so does every page that the source points to."""

import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ("configs", "deployments", "docs", "engine", "examples", "k8s", "scripts", "tests")
PAGES = [ROOT / "README.md", *sorted(page for folder in FOLDERS for page in (ROOT / folder).rglob("*.md"))]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def outside_code_blocks(text):
    return re.sub(r"^```.*?^```", "", text, flags=re.MULTILINE | re.DOTALL)


def anchors(text):
    """The anchors that GitHub gives the headings. A repeated heading gets a number."""
    headings = re.findall(r"^#+ (.*)", outside_code_blocks(text), re.MULTILINE)
    slugs = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{index}" if index else slug for slug, count in slugs.items() for index in range(count)}


def leads_somewhere(link, source):
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target.read_text()))


def broken_links(page):
    prose = re.sub(r"`[^`]*`", "code", outside_code_blocks(page.read_text()))
    links = re.findall(r"\]\((?!\w+:)([^)]+)\)", prose)
    return [link for link in links if not leads_somewhere(link, page)]


def missing_paths(text):
    paths = re.findall(rf"(?<![\w/.-])(?:{'|'.join(FOLDERS)})/[\w./-]*", text)
    return [path for path in paths if not (ROOT / path.rstrip(".")).exists()]


def missing_modules(text):
    """Modules are looked up as files, so an old name that only still imports counts as missing."""

    def is_file(name):
        return (ROOT / f"{name.replace('.', '/')}.py").exists()

    def is_defined(name):
        if is_file(name) or is_file(f"{name}.__init__"):
            return True
        module, _, attribute = name.rpartition(".")
        return is_file(module) and re.search(rf"\b{attribute}\b", (ROOT / f"{module.replace('.', '/')}.py").read_text())

    programs = re.findall(r"python -m ([\w.]+)", text)
    names = re.findall(r"(?:`|from |import_path: )((?:deployments|engine|scripts|tests)(?:\.\w+)+)[`: ]", text)
    return [name for name in programs if not (is_file(name) or is_file(f"{name}.__main__"))] + [
        name for name in names if not is_defined(name)
    ]


@each_page
def test_links_and_their_anchors_exist(page):
    assert broken_links(page) == []


@each_page
def test_paths_exist(page):
    assert missing_paths(page.read_text()) == []


@each_page
def test_modules_exist(page):
    assert missing_modules(page.read_text()) == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))


def test_pages_that_the_source_mentions_exist():
    files = [file for folder in FOLDERS for file in (ROOT / folder).rglob("*") if file.is_file()]
    sources = [file for file in files if file.suffix not in (".md", ".pyc", ".png", ".safetensors")]
    mentions = [
        (str(file.relative_to(ROOT)), link)
        for file in [*sources, ROOT / "pyproject.toml"]
        for link in re.findall(r"\bdocs/[\w-]+\.(?:md|png)(?:#[\w-]+)?", file.read_text(errors="ignore"))
    ]
    assert mentions
    assert [(file, link) for file, link in mentions if not leads_somewhere(link, ROOT / "README.md")] == []


def test_the_checks_find_what_is_broken(tmp_path):
    (tmp_path / "b.md").write_text("# The `plan` command: will it fit?\n```sh\n# a comment\n```\n")
    (page := tmp_path / "a.md").write_text(
        "# Top\n[fine](b.md#the-plan-command-will-it-fit) [fine](#top) [fine](https://example.com) `![](url)`\n"
        "[over two\nlines](c.md) [`code`](b.md#a-comment) [here](#bottom)"
    )
    assert broken_links(page) == ["c.md", "b.md#a-comment", "#bottom"]
    assert missing_paths("See engine/core.py. Or `engine/gone.py`.") == ["engine/gone.py"]
    text = "python -m scripts.soak; python -m scripts.gone; `engine.errors.SetupError`, `engine.errors.Gone`"
    assert missing_modules(text) == ["scripts.gone", "engine.errors.Gone"]
