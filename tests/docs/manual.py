"""Reads the manual's pages and their blocks of code."""

import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

from harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_LAUNCHERS = ("salloc", "srun", "time")  # which take a command after their own options


class Block(NamedTuple):
    page: Path
    line: int
    code: str

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"

    @property
    def file_name(self):
        """The name that a first line such as `# my_env.py` gives it, or None."""
        named = re.match(r"# ([\w/-]+\.py)\b", self.code)
        return named and named[1]


def blocks(page, *languages):
    text = page.read_text()
    return [
        Block(page, text.count("\n", 0, found.start()) + 1, textwrap.dedent(found[3]))
        for found in _FENCED.finditer(text)
        if found[2] in languages
    ]


def hpcrl_commands(script):
    """Yields the arguments of each `hpcrl` command in a shell script."""
    variables = {}
    for line in script.replace("\\\n", " ").splitlines():
        expanded = re.sub(r"\$(\w+)", lambda name: variables.get(name[1], name[0]), line)
        for words in _simple_commands(expanded):
            while words and (assigned := _ASSIGNMENT.fullmatch(words[0])):
                variables[assigned[1]] = assigned[2]
                words = words[1:]
            programs = [Path(word).name for word in words]
            if "hpcrl" in programs and programs[0] in ("hpcrl", *_LAUNCHERS):
                yield words[programs.index("hpcrl") + 1 :]


def _simple_commands(line):
    """Splits a line into lists of words, at pipes, redirections and the like."""
    lexer = shlex.shlex(line.replace(" 2>", " >"), posix=True, punctuation_chars=";&|<>")
    lexer.whitespace_split = True
    commands = [[]]
    for word in lexer:
        if word and not word.strip(";&|<>"):
            commands.append([])
        else:
            commands[-1].append(word)
    return commands
