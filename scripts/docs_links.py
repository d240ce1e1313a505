"""A MkDocs hook that lets the pages link to files outside docs/, as they do in the repository.

Each such file or directory gets a page of its own, so the site needs no repository host.
"""

import pathlib
import posixpath
import re

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = pathlib.Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
# A code block, which stays as it is, or the path of a relative link.
_LINK = re.compile(r"^```.*?^```|(?<=\]\()(?!\w+:)([^)#\s]+)", re.DOTALL | re.MULTILINE)
_LANGUAGES = {".py": "python", ".yaml": "yaml", ".json": "json", ".sh": "sh", ".h": "cpp"}

_sources: dict[str, pathlib.Path] = {}  # of each page, by its place in the site


def _place(path: pathlib.Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    name = path.relative_to(ROOT).as_posix()
    if name == "README.md":  # which MkDocs would take for the home page
        return "readme.md"
    return name if path.suffix == ".md" else f"source/{name.lstrip('.')}.md"


def _markdown(path: pathlib.Path) -> str:
    if path.suffix == ".md":
        return path.read_text()
    if path.is_dir():
        names = sorted(p.name for p in path.iterdir() if p.is_file())
        body = "\n".join(f"- [{name}]({path.name}/{name})" for name in names)
    else:
        body = f"````{_LANGUAGES.get(path.suffix, 'text')}\n{path.read_text()}````"
    return f"# {path.relative_to(ROOT)}\n\n{body}\n"


def _target(source: pathlib.Path, link: str | None) -> pathlib.Path | None:
    """None for a broken link, which MkDocs then reports."""
    path = (source.parent / link).resolve() if link else None
    return path if path and path.exists() and path.is_relative_to(ROOT) else None


def on_files(files: Files, config: MkDocsConfig) -> Files:
    _sources.clear()
    pending = [ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *DOCS.rglob("*.md")]
    while pending:
        path = pending.pop()
        if (place := _place(path)) in _sources:
            continue
        _sources[place], text = path, _markdown(path)
        if not path.is_relative_to(DOCS):
            level = InclusionLevel.NOT_IN_NAV  # allowed there, and not required
            files.append(File.generated(config, place, content=text, inclusion=level))
        targets = (_target(path, link) for link in _LINK.findall(text))
        pending += [target for target in targets if target and not target.is_relative_to(DOCS)]
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    here = page.file.src_uri

    def relink(match: re.Match[str]) -> str:
        target = _target(_sources[here], match[1])
        return posixpath.relpath(_place(target), posixpath.dirname(here)) if target else match[0]

    return _LINK.sub(relink, markdown)
