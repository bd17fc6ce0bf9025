"""The site's settings and its hook, on a tiny manual. `make docs` builds the real one."""

import re
import tomllib

import pytest
import yaml

from harness import ROOT


def build(folder, files):
    """Builds a site from the files, by their paths in a repository, and returns its folder."""
    pytest.importorskip("mkdocs")
    from mkdocs.commands.build import build
    from mkdocs.config import load_config

    for name, text in ({"CHANGELOG.md": "# Changes\n"} | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    places = dict(docs_dir=str(folder / "docs"), site_dir=str(folder / "site"))
    pages = [name.removeprefix("docs/") for name in files if name.startswith("docs/")]
    build(load_config(str(ROOT / "mkdocs.yml"), nav=pages, **places))
    return folder / "site"


def test_linked_files_become_pages_and_nothing_comes_from_another_host(tmp_path):
    site = build(
        tmp_path,
        {
            "docs/index.md": "# Home\n\n## W&B, `--json`\n",
            "docs/how-to/a.md": "[One](../../configs/a.py), [all](../../.ci), [news](../../CHANGELOG.md#new)",
            "CHANGELOG.md": "# Changes\n\n## New\n\n[Home](docs/index.md#wb---json)\n",
            "configs/a.py": 'text = """\n```\n<b>[x](y)\n"""\n',
            ".ci/run": "make lint\n",
            ".ci/figure.png": "\0picture",
        },
    )
    links = set(re.findall(r'href="\.\./repository/(.*?)"', (site / "how-to/a.html").read_text()))
    assert links == {"configs/a.py.html", "ci.html", "CHANGELOG.html#new"}
    assert "&lt;b&gt;[x](y)" in (site / "repository/configs/a.py.html").read_text()
    assert "make lint" in (site / "repository/ci/run.html").read_text()
    assert (site / "repository/ci/figure.png").read_text() == "\0picture"
    assert 'href="../index.html#wb---json"' in (site / "repository/CHANGELOG.html").read_text()
    loaded = re.findall(r'<(?:link|script|img)\b[^>]*(?:href|src)="(.*?)"', (site / "index.html").read_text())
    assert loaded
    assert [address for address in loaded if re.match(r"\w+:|/", address)] == []


@pytest.mark.parametrize("target", ["../configs/gone.py", "gone.md", "../CHANGELOG.md#gone"])
def test_a_broken_link_fails_the_build(tmp_path, target):
    exceptions = pytest.importorskip("mkdocs.exceptions")
    with pytest.raises(exceptions.Abort, match="1 warnings"):
        build(tmp_path, {"docs/index.md": f"[A link]({target})\n"})


def test_the_citation_has_the_packages_version():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text())
    assert citation["version"] == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
