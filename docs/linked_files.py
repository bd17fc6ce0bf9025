"""A MkDocs hook that adds the files outside docs/ to which the manual links, as pages under repository/.

A link such as ../../configs/pong_ppo.py then works both on GitHub and in the site.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from pygments.lexers import find_lexer_class_for_filename

LINK_TARGET = re.compile(r"(?<=\]\()[^)#\s]+")  # without its anchor
NOT_SEARCHED = "---\nsearch:\n  exclude: true\n---\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    site = Site(files, config)
    for page in files.documentation_pages():
        page.content_string = site.relinked(page.content_string, site.docs / page.src_uri)
    site.add(site.root / "CHANGELOG.md")  # the navigation links to it
    return files


class Site:
    """The site's files, to which it adds those of the repository as it meets links to them."""

    def __init__(self, files: Files, config: MkDocsConfig) -> None:
        self.files = files
        self.config = config
        self.docs = Path(config.docs_dir).resolve()
        self.root = self.docs.parent

    def relinked(self, markdown: str, source: Path) -> str:
        """Returns the text of `source`, with links that lead to their targets' places in the site."""

        def relink(link: re.Match[str]) -> str:
            folder = source if source.is_dir() else source.parent
            target = (folder / link[0]).resolve()
            if not (target.is_relative_to(self.root) and target.exists()):
                return link[0]  # a URL, or a broken link that MkDocs will report
            self.add(target)
            return posixpath.relpath(self.place(target), posixpath.dirname(self.place(source)) or ".")

        return LINK_TARGET.sub(relink, markdown)

    def is_in_manual(self, path: Path) -> bool:
        """Returns whether MkDocs itself puts the file into the site."""
        return path.is_relative_to(self.docs) and path.is_file() and path.suffix != ".py"

    def place(self, path: Path) -> str:
        """Returns the path that a file or folder has among the site's sources."""
        if self.is_in_manual(path):
            return path.relative_to(self.docs).as_posix()
        # MkDocs leaves out the names that begin with a dot.
        name = "/".join(["repository", *(part.lstrip(".") for part in path.relative_to(self.root).parts)])
        return name if path.suffix == ".md" or is_copied(path) else f"{name}.md"

    def add(self, path: Path) -> None:
        if self.is_in_manual(path) or self.files.get_file_from_path(self.place(path)):
            return
        file = File.generated(self.config, self.place(path), content="", inclusion=InclusionLevel.NOT_IN_NAV)
        self.files.append(file)  # before its own links are followed, as they may lead back to it
        if is_copied(path):
            file.content_bytes = path.read_bytes()
        elif path.suffix == ".md":
            file.content_string = self.relinked(path.read_text(encoding="utf-8"), path)
        else:
            body = self.relinked(listing(path), path) if path.is_dir() else code_block(path)
            file.content_string = f"{NOT_SEARCHED}# `{path.relative_to(self.root).as_posix()}`\n\n{body}"


def is_copied(path: Path) -> bool:
    """Returns whether the file goes into the site as it is, as a figure or another binary file does."""
    return path.is_file() and (path.suffix == ".svg" or b"\0" in path.read_bytes())


def listing(folder: Path) -> str:
    names = sorted(path.name for path in folder.iterdir())
    shown = [name for name in names if not name.startswith(".") and name != "__pycache__"]
    return "".join(f"- [`{name}`]({name})\n" for name in shown)


def code_block(path: Path) -> str:
    lexer = find_lexer_class_for_filename(path.name)
    language = lexer.aliases[0] if lexer else "text"
    fence = "`" * 8  # longer than any in the file
    return f"{fence}{language}\n{path.read_text(encoding='utf-8').rstrip()}\n{fence}\n"
