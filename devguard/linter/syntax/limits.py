"""Refuses source that libcst's parser would crash or stall on. Real code stays far below."""

import re

from devguard.linter.errors import SourceError

MAX_UNIT_CHARACTERS = 1_000_000
MAX_BRACKETS = 100
MAX_CHAIN = 2_500
MAX_INDENTS = 100

_TOKEN = re.compile(r'[()\[\]{},\n]|[-+*/%@&|^~.<>]+|["\']+|\b(?:and|or|not|if|lambda|await)\b')
_OPERATORS_ONLY = {code: None for code in range(128) if chr(code) not in "-+*/%@&|^~.<>([{"}
_BRACKETS_ONLY = dict.fromkeys(range(128)) | str.maketrans("([{)]}", "((()))")


def check_unit(masked: str) -> None:
    if len(masked) > MAX_UNIT_CHARACTERS:
        raise SourceError(f"one statement is longer than {MAX_UNIT_CHARACTERS:,} characters")
    if _nesting(masked) > MAX_BRACKETS:
        raise SourceError(f"brackets are nested more than {MAX_BRACKETS} deep")
    if len(masked.translate(_OPERATORS_ONLY)) + len(masked.split()) <= MAX_CHAIN:
        return  # too few tokens to matter
    if max(_longest_chain(masked), masked.count("elif")) > MAX_CHAIN:
        raise SourceError(f"more than {MAX_CHAIN:,} operators, calls or `elif`s are chained")
    if (
        len({len(line) - len(line.lstrip()) for line in masked.split("\n") if line.strip()})
        > MAX_INDENTS
    ):
        raise SourceError(f"more than {MAX_INDENTS} different indents")


def _nesting(masked: str) -> int:
    brackets, depth = masked.translate(_BRACKETS_ONLY), 0
    while "()" in brackets and depth <= MAX_BRACKETS:
        brackets, depth = brackets.replace("()", ""), depth + 1
    return depth


def _longest_chain(masked: str) -> int:
    """An upper bound on the depth of the syntax tree: the links since the last comma or line."""
    enclosing, start, links, longest = list[tuple[int, int]](), 0, 0, 0
    for token in _TOKEN.findall(masked):
        if token in "([{":
            enclosing.append((start, links + 1))
            start = links = links + 1
        elif token in ")]}":
            start, links = enclosing.pop() if enclosing else (0, 0)
        elif token == "," or (token == "\n" and not enclosing):
            links = start
        elif token != "\n":
            links += 1 if token[0] in "\"'" or token.isalpha() else len(token)
        longest = max(longest, links)
    return longest
