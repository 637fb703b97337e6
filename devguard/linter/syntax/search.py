"""Searches text for where something may be. A search may find too much, but never too little."""

import re
from collections.abc import Iterator

from devguard.linter.syntax.outline import Unit
from devguard.linter.syntax.source import WORD, Source

SUPPRESSION = "devguard"
_GAP = r"(?:[\s\\]|#[^\n]*\n)*"
_ATTRIBUTE = re.compile(r"\.[\s\\]*(\w+)")
_IMPORTED = re.compile(r"(import\b(?:[ \t\\\n]*\((?:[^)#]+|#.*\n)*|(?:.*\\\n)*.*))")
_INDEXED_CALL = re.compile(rf"\](?<![\"']\])(?=[\s\\#()]){_GAP}(?:\){_GAP})*\(")
_STORE = re.compile(r"(?:\]|\.\s*\w+[ \t]*(?::[^=\n]*)?)[ \t)]*=(?!=)")
# Apart, since a pattern that starts with a literal is searched for many times faster.
_DEVICE_ARGUMENT = re.compile(r"device(?<!\.device)[\s\\]*=(?!=)")
_MOVE = re.compile(r"\.[\s\\]*(?:new_[ezoft]|(?:to|cuda|xpu|npu)[\s\\)]*\()")
_ALIASED = re.compile(  # `= a.b`, `= a[b]` or `= a.get(`, but no other call
    r"[ \t]*(?::[^=\n]*)?=[\s(]*(\w+)[\w.]*+(?:(?<=get)|(?<=setdefault)|(?<=type)|(?!\())"
)
_HEADERS = ("if", "elif", "else", "try", "except", "for", "while", "with", "case")
_PUNCTUATION = re.compile(r"[()\n]|=(?<![=!<>]=)(?!=)")


def words_of(text: str) -> tuple[set[str], set[str], set[str]]:
    """What the text imports, the attributes that it reads, and the modules that it imports from."""
    parts, modules = _IMPORTED.split(text), set[str]()
    for number in range(0, len(parts) - 1, 2):
        code, _, path = parts[number].rpartition("from ")
        if path.endswith(" ") and path[:-1].replace(".", "_").isidentifier():
            parts[number] = code
            modules.update(path[:-1].split("."))
    clauses = " ".join(parts[1::2])
    imported = {*WORD.findall(clauses), *"*" * ("*" in clauses)}
    return imported, {*_ATTRIBUTE.findall("".join(parts))}, modules


def indexed_calls(text: str) -> Iterator[int]:
    """Each `a[b](`, but not `a["b"](`."""
    return (found.start() for found in _INDEXED_CALL.finditer(text))


def may_run_a_kernel(source: Source, at: int) -> bool:
    """For `.run` at this offset. A compiled kernel's takes a grid, a stream and more."""
    is_called = after(source, at + 3).lstrip(")")[:1] == "("
    arguments = source.masked[at : source.closing(source.masked.find("(", at))] * is_called
    return "grid" in arguments or "*" in arguments or arguments.count(",") > 5


def placements(text: str) -> Iterator[int]:
    """Each `device=`, `_like(`, `.new_`, `.to(`, `.cuda(` and `](`."""
    yield from (found.start() for found in _DEVICE_ARGUMENT.finditer(text))
    at = -1
    while (at := text.find("_like", at + 1)) >= 0:
        yield at
    yield from (found.start() for found in _MOVE.finditer(text))
    yield from indexed_calls(text)


def stored_into(source: Source, start: int, end: int) -> Iterator[tuple[str, bool]]:
    """`a` for each `a.b =`, and with True for each `a[b][c] =`."""
    text = source.parens
    for found in _STORE.finditer(source.masked, start, end):
        at = found.start() + (found[0][0] == "]")
        while found[0][0] == "]" and at > start and text[at - 1] == ")":
            depth, at = -1, at - 1
            while depth and at > start:
                at, last = max(text.rfind("(", start, at), start), at
                depth += source.depth(at, last)
        annotated, colon, _ = text[text.rfind("\n", 0, at) + 1 : at].partition(":")
        name = annotated.replace(".", "").replace(",", " ").replace("(", " ").split()[-1:]
        if not (colon and name and name[0].isidentifier() and annotated.split()[0] not in _HEADERS):
            yield ")" if source.masked[at] == "(" else before(source, at), found[0][0] == "]"


def chain_start(source: Source, at: int) -> str:
    """`a` for the `c` of `a.b.c`."""
    while before(source, at) == ".":
        dot = source.masked.rfind(".", 0, at)
        if not (word := receiver(source, at)).isidentifier():
            return word
        at = source.masked.rfind(word, 0, dot)
    found = WORD.match(source.masked, at)
    return found[0] if found else ""


def origins(source: Source, word: str, start: int, end: int) -> set[str]:
    """The variables from which a function may reach this container, by attributes and items."""
    queue = [word]
    for each in queue:
        for at in source.occurrences(each, start, end):
            found = chain_start(source, at)
            if found == each and (value := _ALIASED.match(source.masked, at + len(each))):
                found = chain_start(source, value.start(1))
            queue += [found] * (found not in queue)
    return {*queue}


def is_probed(source: Source, word: str, start: int, end: int) -> bool:
    """Whether the code may ask this container if it has a key."""
    code = source.masked[start:end]
    if word == "get" or "KeyError" in code or "LookupError" in code:
        return True
    for at in source.occurrences(word, start, end) if word.isidentifier() else ():
        earlier = source.masked[max(at - 400, start) : at].rpartition("=")[2]
        following = after(source, at + len(word))
        if following.startswith("["):
            following = after(source, source.closing(at + len(word)))
        is_asked = "in" in WORD.findall(earlier)[-3:] and ":" not in earlier.rpartition(" in")[2]
        if is_asked or following.lstrip(")").startswith((".get", "is")):
            return True
    return False


def before(source: Source, at: int) -> str:
    """The word or the sign that precedes this offset."""
    text = source.masked[max(at - 400, 0) : at].rstrip()
    return WORD.findall(text[-80:])[-1] if text[-1:].isalnum() or text[-1:] == "_" else text[-1:]


def after(source: Source, at: int) -> str:
    """The code that follows this offset, as far as a few tokens."""
    return "".join(source.masked[at : at + 400].split(None, 3)[:3])


def may_be_target(source: Source, at: int) -> bool:
    """Whether the word at this offset may stand left of an `=`."""
    text = source.parens
    while found := _PUNCTUATION.search(text, at):
        sign, at = found[0], found.end()
        if sign == "(":
            at = source.closing(found.start())
        elif sign == ")":
            return after(source, at).startswith(("=", ","))
        elif sign == "=" or before(source, at) != ",":
            return sign == "=" or after(source, at).startswith(")=")
    return False


def may_bind(source: Source, at: int) -> bool:
    """Whether the word at this offset may be given a value there."""
    if source.is_imported(at) or before(source, at) in ("def", "class", "as"):
        return True
    line = source.masked[source.masked.rfind("\n", 0, at) + 1 : at]
    return "for" in line.split() or may_be_target(source, at)


def may_be_entered(source: Source, at: int) -> bool:
    """Whether the word at this offset may be part of a decorator or of what `with` enters."""
    masked = source.masked
    start = masked.rfind("\n", 0, at) + 1
    while start and before(source, start) in ("(", ",", "else", "if"):
        start = masked.rfind("\n", 0, start - 1) + 1
    return (
        masked[start:at].lstrip().startswith(("with", "@", "async")) or "enter" in masked[start:at]
    )


def first_parameter_precedes(source: Source, unit: Unit, signs: tuple[str, ...]) -> bool:
    """Whether the function's first parameter is followed, somewhere, by one of these."""
    opener = source.masked.find("(", unit.header)
    word = "".join(WORD.findall(source.masked, opener, opener + 400)[:1])
    found = source.occurrences(word, source.closing(opener), unit.end)
    return any(after(source, at + len(word)).startswith(signs) for at in found)


def is_bare(source: Source, at: int, word: str) -> bool:
    """Whether the word at this offset stands for itself: it is no import, and no dot follows."""
    following = after(source, at + len(word))
    return not (source.is_imported(at) or following.startswith((".", "import", "=", "(")))


def receiver(source: Source, at: int) -> str:
    """`a` for the `b` of `a.b` or `(a).b`, and nothing for a bare `b`."""
    if before(source, at) != ".":
        return ""
    dot = source.masked.rfind(".", 0, at)
    written = source.masked[max(dot - 400, 0) : dot]
    return before(source, dot - len(written) + len(written.rstrip(") \t\n")))


def is_called_or_imported(source: Source, at: int, word: str) -> bool:
    """Whether the word at this offset is `word(`, `word[...](`, or is imported under its name."""
    end = at + len(word)
    following = after(source, end)
    if following.startswith(("[", "(")):
        return following[0] == "(" or after(source, source.closing(end)).startswith("(")
    return source.is_imported(at) and source.masked[end : end + 9].split()[:1] != ["as"]


def aliases(source: Source, word: str) -> Iterator[str]:
    """`a` for each `word as a` and `a = b.word`."""
    for at in source.occurrences(word):
        rest = source.masked[at + len(word) : at + 400].split(None, 2)
        if rest[:1] == ["as"]:
            yield from WORD.findall(rest[1])[:1]
        elif source.masked[at + len(word) : at + 400].lstrip(" ")[:1] in ("\n", ")", ""):
            head, sign, tail = source.masked[max(at - 400, 0) : at].rpartition("=")
            if (
                sign
                and not source.depth(
                    max(at - len(head.rpartition("\n")[2] + tail) - 1, 0), at - len(tail)
                )
                and head[-1:] not in ("", "=", "!", "<", ">")
                and "".join(tail.split()).lstrip("(").replace(".", "_").isidentifier()
            ):
                yield from WORD.findall(head.rpartition("\n")[2].partition(":")[0])[-1:]
