"""Adds an import where isort and ruff would put it, as far as the file keeps to their order."""

import ast
import sys
from itertools import takewhile

from devguard.linter.fix.style import Style
from devguard.linter.fix.verify import parse, verify

Statement = ast.Import | ast.ImportFrom
_FUTURE, _STANDARD, _THIRD_PARTY, _FIRST_PARTY, _LOCAL = range(5)


class ImportEditor:
    """`lines` are the top of a file, up to its first use of the name. They keep their line ends."""

    def __init__(self, lines: list[str], newline: str, style: Style, own: set[str]) -> None:
        self.lines, self._newline, self._style = lines, newline, style
        self._own = own.union(style.first_party).difference(style.third_party)

    def add(self, text: str) -> None:
        before = "".join(self.lines)
        tree, new = parse(before), ast.parse(text).body[0]
        assert isinstance(new, Statement)
        block = self._block(tree.body)
        if not block:
            self._start(tree, new)
        elif not self._merge(block, new):
            self._insert(tree, block, new)
        verify(tree, before, "".join(self.lines))

    def _block(self, body: list[ast.stmt]) -> list[Statement]:
        """The first run of imports, or the last if the file changes where they are found."""
        blocks: list[list[Statement]] = [[]]
        for node, following in zip(body, [*body[1:], None], strict=False):
            if isinstance(node, Statement) and not (following and following.lineno == _end(node)):
                blocks[-1].append(node)
            elif isinstance(node, ast.Expr) and ast.unparse(node).startswith("sys.path."):
                blocks = (
                    [[]]
                    if any(isinstance(n, Statement) for n in body[body.index(node) :])
                    else blocks
                )
            else:
                blocks.append([])
        return next(filter(None, blocks), [])

    def _start(self, tree: ast.Module, new: Statement) -> None:
        position = int(ast.get_docstring(tree) is not None)
        blank = self._newline
        if position:
            row = _end(tree.body[0])
            self.lines[row:row] = [blank, ast.unparse(new) + blank]
        else:
            first = tree.body[0] if tree.body else None
            heads = [first, *getattr(first, "decorator_list", ())]
            row = min((each.lineno - 1 for each in heads if each), default=len(self.lines))
            is_definition = not first or isinstance(first, ast.FunctionDef | ast.ClassDef)
            self.lines[row:row] = [ast.unparse(new) + blank, *[blank] * (1 + is_definition)]
        tree.body.insert(position, new)

    def _merge(self, block: list[Statement], new: Statement) -> bool:
        """Into a statement that imports other names from the same module."""
        if self._style.force_single_line or isinstance(new, ast.Import) or new.names[0].asname:
            return False
        for old in block:
            is_plain = all(each.name != "*" and not each.asname for each in old.names)
            is_kin = is_plain and not old.is_lazy and _origin(old) == _origin(new)
            if is_kin and isinstance(old, ast.ImportFrom) and self._add_name(old, new.names[0]):
                return True
        return False

    def _add_name(self, old: ast.ImportFrom, alias: ast.alias) -> bool:
        key, lines, newline = _member_key(alias.name), self.lines, self._newline
        position = sum(1 for _ in takewhile(lambda a: _member_key(a.name) < key, old.names))
        names = [*old.names[:position], alias, *old.names[position:]]
        first, rows = old.lineno - 1, [each.lineno for each in old.names]
        if _end(old) == old.lineno and "#" not in lines[first]:
            head, words = f"from {_origin(old)} import ", [each.name for each in names]
            text = head + ", ".join(words)
            if len(text) > self._style.line_length:
                text = newline.join([head + "(", *(f"    {word}," for word in words), ")"])
            lines[first] = text + newline
        elif len({old.lineno, *rows, _end(old)}) == len(rows) + 2 and "," in lines[rows[-1] - 1]:
            model = lines[rows[0] - 1]
            indent = model[: len(model) - len(model.lstrip())]
            lines.insert(
                rows[position - 1] if position else old.lineno, f"{indent}{alias.name},{newline}"
            )
        else:
            return False
        old.names = names
        return True

    def _insert(self, tree: ast.Module, block: list[Statement], new: Statement) -> None:
        section = self._section(new)
        kin = [each for each in block if self._section(each) == section]
        earlier = [each for each in kin or block if self._key(each) <= self._key(new)]
        after = next(reversed(earlier), None)
        if after:
            row, position = _end(after), tree.body.index(after) + 1
            following = next(iter(block[block.index(after) + 1 :]), None)
        else:
            following = (kin or block)[0]
            position = tree.body.index(following)
            row = self._above_comments(following) if position else following.lineno - 1
        above, below = self._gap(after, new), self._gap(new, following)
        if following and row <= self._above_comments(following) < following.lineno - 1:
            below = max(below, 1)  # isort sets a commented import apart
        if after and following:  # the blank lines that are there go to the side that needs them
            blanks = sum(1 for _ in takewhile(lambda line: not line.strip(), self.lines[row:]))
            kept = min(blanks, above) if blanks > below else 0
            row, above, below = row + kept, above - kept, max(below - (blanks - kept), 0)
        blank = self._newline
        self.lines[row:row] = [*[blank] * above, ast.unparse(new) + blank, *[blank] * below]
        tree.body.insert(position, new)

    def _above_comments(self, node: Statement) -> int:
        row = node.lineno - 1
        while row and self.lines[row - 1].startswith("#"):
            row -= 1
        return row

    def _gap(self, upper: Statement | None, lower: Statement | None) -> int:
        if upper is None or lower is None:
            return 0
        if self._section(upper) != self._section(lower):
            return 1
        is_split = type(upper) is not type(lower) and not self._style.force_sort_within_sections
        return self._style.lines_between_types if is_split else 0

    def _section(self, node: Statement) -> int:
        root = _origin(node).partition(".")[0]
        if root in ("", "__future__"):
            return _FUTURE if root else _LOCAL
        if root in self._own:
            return _FIRST_PARTY
        return _STANDARD if root in sys.stdlib_module_names else _THIRD_PARTY

    def _key(self, node: Statement) -> tuple[int, bool, bool, int, str, bool, tuple[int, str]]:
        is_from, origin = isinstance(node, ast.ImportFrom), _origin(node)
        is_later = is_from and not self._style.force_sort_within_sections
        level = node.level if isinstance(node, ast.ImportFrom) else 0
        name = _member_key(node.names[0].name)
        return (
            self._section(node),
            bool(node.is_lazy),
            is_later,
            -level,
            origin.lower(),
            is_from,
            name,
        )


def _origin(node: Statement) -> str:
    if isinstance(node, ast.Import):
        return node.names[0].name
    return "." * node.level + (node.module or "")


def _member_key(name: str) -> tuple[int, str]:
    """Constants, then classes, then the rest."""
    return 0 if name.isupper() and len(name) > 1 else 1 if name[0].isupper() else 2, name.lower()


def _end(node: ast.stmt) -> int:
    return node.end_lineno or node.lineno
