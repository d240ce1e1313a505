"""A MkDocs hook that adds the pages outside docs/, and keeps the links to and from them working."""

import pathlib
import re

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = pathlib.Path(__file__).resolve().parents[1]
OUTSIDE = ("CHANGELOG.md", "CONTRIBUTING.md")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for name in OUTSIDE:
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.src_uri in OUTSIDE:
        return markdown.replace("](docs/", "](")
    return re.sub(rf"\.\./({'|'.join(OUTSIDE)})(?=[)#])", r"\1", markdown)
