"""Rewriting the fixtures in ways that keep their meaning changes none of the linter's answers."""

import ast
import bisect
import builtins
import functools
import json
import random
import re
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import libcst as cst
import pytest

SEED = 0
FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
CASES = [*sorted(FIXTURES.glob("launches/*")), *sorted(FIXTURES.glob("rules/*"))]
# Names and remarks that would mislead a reader who went by spelling.
NAMES = [
    *("value", "block_table", "launch_key", "to_import", "world_size", "rank", "local_rank"),
    *("device", "device_index", "stream", "grid", "kernel", "cache", "key", "guard", "ctx"),
    *("n", "size", "num_warps", "BLOCK", "eps", "config", "out", "tensor", "index", "é"),
]
REMARKS = [
    "world_size, rank and init_process_group",
    "with torch.cuda.device(x.device):",
    "torch.cuda.set_device(0) or kernel[grid](x)",
    "import triton; def f(: [ it's",
    "class A(torch.autograd.Function): backward",
]
UNRELATED = "import subprocess\n\n\ndef unrelated_{0}(line):\n    return subprocess.run(line)\n"


class Case:
    """A fixture: one file, or a package."""

    def __init__(self, path):
        paths = sorted(path.rglob("*.py")) if path.is_dir() else [path]
        self.sources = {each.relative_to(FIXTURES): each.read_bytes() for each in paths}
        self.modules = {name: cst.parse_module(source) for name, source in self.sources.items()}
        self.nodes = [node for each in self.sources.values() for node in ast.walk(ast.parse(each))]
        strings = [each for each in self.values(ast.Constant, "value") if isinstance(each, str)]
        self.quoted = set(re.findall(r"\w+", " ".join(strings)))
        self.imported = {
            word
            for node in self.nodes
            if isinstance(node, ast.Import | ast.ImportFrom)
            for word in re.findall(r"\w+", ast.unparse(node))
        }

    def values(self, kind, field):
        return {getattr(node, field) for node in self.nodes if isinstance(node, kind)}

    def bound_in(self, *kinds):
        return {name for node in self.nodes if isinstance(node, kinds) for name in bound_in(node)}


def bound_in(scope):
    """The names that a module, class or function binds in its own body."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        else:
            yield from bound_in(node)


class Rewrite(cst.CSTTransformer):
    """Is made for one case, and applied to each of its modules."""

    def __init__(self, case, generator):
        self.case, self.random = case, generator

    def often(self):
        return self.random.random() < 0.7


class Layout(Rewrite):
    """Changes no node of the `ast`."""

    def visit_FormattedString(self, node):
        return False


class Spaces(Layout):
    def gap(self):
        return cst.SimpleWhitespace(self.random.choice(["", " ", " ", "  ", "\t"]))

    def change(self, node, *fields):
        return node.with_changes(**{field: self.gap() for field in fields})

    def leave_Call(self, _, node):
        return self.change(node, "whitespace_after_func", "whitespace_before_args")

    def leave_Subscript(self, _, node):
        return self.change(node, "whitespace_after_value")

    def leave_AssignTarget(self, _, node):
        return self.change(node, "whitespace_before_equal", "whitespace_after_equal")

    def leave_AssignEqual(self, _, node):
        return self.change(node, "whitespace_before", "whitespace_after")

    def leave_Attribute(self, _, node):
        dot = self.change(node.dot, "whitespace_before", "whitespace_after")
        return node.with_changes(dot=dot)

    def leave_FunctionDef(self, _, node):
        return self.change(node, "whitespace_after_name", "whitespace_before_colon")

    def leave_Decorator(self, _, node):
        return self.change(node, "whitespace_after_at")


class Backslashes(Spaces):
    def gap(self):
        return cst.SimpleWhitespace(self.random.choice(["", " \\\n", " \\\n      "]))


class BrokenLines(Layout):
    """Breaks calls over several lines, with comments in the gaps."""

    def gap(self):
        comment = cst.Comment(f"# {self.random.choice(REMARKS)}") if self.often() else None
        return cst.ParenthesizedWhitespace(
            first_line=cst.TrailingWhitespace(comment=comment),
            last_line=cst.SimpleWhitespace(" " * self.random.choice([0, 4, 13])),
        )

    def leave_Call(self, _, node):
        if isinstance(node.func, cst.Subscript):
            return node.with_changes(
                func=node.func.with_changes(whitespace_after_value=self.gap()),
                whitespace_after_func=self.gap(),
                lpar=[cst.LeftParen()],
                rpar=[cst.RightParen()],
            )
        return node.with_changes(whitespace_before_args=self.gap()) if self.often() else node


class Parentheses(Layout):
    def wrap(self, node, field):
        value = getattr(node, field)
        if value is None or not self.often():
            return node
        value = value.with_changes(
            lpar=[cst.LeftParen(), *value.lpar], rpar=[*value.rpar, cst.RightParen()]
        )
        return node.with_changes(**{field: value})

    def wrap_value(self, _, node):
        return self.wrap(node, "value")

    leave_Subscript = leave_Arg = leave_Assign = leave_Return = leave_Attribute = wrap_value

    def leave_Call(self, _, node):
        return self.wrap(node, "func")

    def leave_WithItem(self, _, node):
        return self.wrap(node, "item")

    def leave_If(self, _, node):
        return self.wrap(node, "test")

    def visit_Import(self, node):
        return False

    visit_ImportFrom = visit_Import


class Comments(Layout):
    def remark(self):
        return cst.Comment(f"# {self.random.choice(REMARKS)}")

    def leave_TrailingWhitespace(self, _, node):
        return node if node.comment else node.with_changes(comment=self.remark())

    def leave_SimpleStatementLine(self, _, node):
        above = cst.EmptyLine(indent=self.often(), comment=self.remark())
        return node.with_changes(leading_lines=[*node.leading_lines, above])


class SavedOnWindows(Layout):
    """Tabs, CRLF, a byte order mark and no final line end."""

    def leave_Module(self, _, node):
        return node.with_changes(
            default_indent="\t",
            default_newline="\r\n",
            encoding="utf-8-sig",
            has_trailing_newline=False,
        )


class Docstrings(Rewrite):
    def leave_FunctionDef(self, _, node):
        if node.get_docstring() is not None or not isinstance(node.body, cst.IndentedBlock):
            return node
        text = "\n".join(self.random.sample(REMARKS, 3))
        docstring = cst.SimpleStatementLine([cst.Expr(cst.SimpleString(f'"""\n{text}\n"""'))])
        return node.with_changes(body=node.body.with_changes(body=[docstring, *node.body.body]))


class Renaming(Rewrite):
    """Gives variables new names, each the same throughout the case and not yet used there."""

    def __init__(self, case, generator):
        super().__init__(case, generator)
        fixed = case.quoted | set(dir(builtins)) | case.bound_in(ast.ClassDef)
        old = sorted(name for name in self.renamable() - fixed if not name.startswith("__"))
        variables = case.values(ast.Name, "id") | case.values(ast.arg, "arg") | case.imported
        taken = variables | case.bound_in(ast.Module, ast.ClassDef, ast.FunctionDef)
        new = [name for name in NAMES if name not in taken | case.values(ast.keyword, "arg")]
        new += [f"{generator.choice(NAMES)}_{n}" for n in range(len(old) - len(new))]
        generator.shuffle(new)
        # A leading underscore says whether `import *` takes a name.
        self.names = {a: "_" * a.startswith("_") + b for a, b in zip(old, new, strict=False)}
        self.names = {a: b for a, b in self.names.items() if b not in taken}

    def leave_Name(self, _, node):
        return node.with_changes(value=self.names.get(node.value, node.value))

    def leave_Attribute(self, original, node):
        return node.with_changes(attr=original.attr)

    def leave_Arg(self, original, node):
        return node.with_changes(keyword=original.keyword)


class Locals(Renaming):
    def renamable(self):
        case = self.case
        others = case.bound_in(ast.Module) | case.values(ast.arg, "arg") | case.imported
        return case.bound_in(ast.FunctionDef) - others


class Parameters(Renaming):
    def renamable(self):
        case = self.case
        others = case.bound_in(ast.Module) | case.values(ast.keyword, "arg") | case.imported
        return case.values(ast.arg, "arg") - others


class Globals(Renaming):
    """Kernels, functions, classes and constants that no other module names."""

    def renamable(self):
        case = self.case
        others = case.values(ast.Attribute, "attr") | case.values(ast.arg, "arg") | case.imported
        return case.bound_in(ast.Module) - others


class Aliases(Renaming):
    """`import torch as value`, and `from torch import cuda as rank`."""

    def renamable(self):
        case = self.case
        aliases = [node for node in case.nodes if isinstance(node, ast.alias)]
        if len(case.modules) > 1:  # another module may import a name from this one
            imports = [node for node in case.nodes if isinstance(node, ast.Import)]
            aliases = [alias for node in imports for alias in node.names]
        dotted = {each.name.partition(".")[0] for each in aliases if "." in each.name}
        names = {each.name for each in aliases if not each.asname and each.name.isidentifier()}
        others = case.bound_in(ast.Module, ast.FunctionDef) | case.values(ast.arg, "arg")
        return names - dotted - others - {"annotations"}

    def leave_ImportAlias(self, original, node):
        if original.asname:
            return node.with_changes(name=original.name)
        if original.evaluated_name not in self.names:
            return original
        return original.with_changes(asname=cst.AsName(node.name))

    def leave_ImportFrom(self, original, node):
        return node.with_changes(module=original.module)


class Neighbours(Layout):
    """Changes no file. Unrelated ones are put beside them."""

    def visit_Module(self, node):
        return False


REWRITES = [
    *(Spaces, Backslashes, BrokenLines, Parentheses, Comments, SavedOnWindows, Docstrings),
    *(Locals, Parameters, Globals, Aliases, Neighbours),
]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A folder with the fixtures as they are, and one with each rewrite of them."""
    root = tmp_path_factory.mktemp("respelled").resolve()
    (root / "pyproject.toml").touch()
    for path in CASES:
        case = Case(path)
        for name, source in case.sources.items():
            write(root / "original" / name, source)
        for kind in REWRITES:
            rewrite = kind(case, random.Random(f"{SEED}/{kind.__name__}/{path.name}"))
            for name, module in case.modules.items():
                write(root / kind.__name__ / name, module.visit(rewrite).bytes)
    for folder in {path.parent for path in (root / "Neighbours").rglob("*.py")}:
        for number in range(120):
            write(folder / f"unrelated_{number}.py", UNRELATED.format(number).encode())
    return root


@functools.cache
def statement_starts(path):
    """Where the statements start, in order, apart from docstrings."""
    lines = path.read_bytes().splitlines()
    signs = [row for row, line in enumerate(lines, 1) if line.lstrip().startswith(b"@")]
    return sorted(
        (max(row for row in signs if row <= node.decorator_list[0].lineno), 0)
        if getattr(node, "decorator_list", None)
        else (node.lineno, node.col_offset)
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.stmt)
        and not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
    )


def statement_at(path, row, column):
    """The number of the statement at a place. No rewrite changes it."""
    return bisect.bisect_right(statement_starts(path), (row, column - 1)) - 1


@pytest.fixture(scope="module")
def answers(root):
    """Each folder's findings and verdicts, as counts of (file, statement, answer)."""
    found = defaultdict(Counter)
    for command, field in (("check", "code"), ("list", "verdict")):
        arguments = ["-m", "devguard", command, "--no-cache", "--output-format", "json", "."]
        done = subprocess.run([sys.executable, *arguments], cwd=root, capture_output=True)
        assert done.returncode in (0, 1) and done.stdout, done.stderr.decode()
        for each in json.loads(done.stdout):
            path = root / each["filename"]
            folder, *name = path.relative_to(root).parts
            statement = statement_at(path, each["location"]["row"], each["location"]["column"])
            found[folder][Path(*name), statement, each[field]] += 1
    return found


def described(folder, word, changes):
    return [
        f"{folder / name}:{statement_starts(folder / name)[statement][0]}: {word} {answer}"
        for name, statement, answer in sorted(changes)
    ]


@pytest.mark.parametrize("name", [kind.__name__ for kind in REWRITES])
def test_no_answer_changes(root, answers, name):
    before, after = answers["original"], answers[name]
    assert before.total() > len(CASES)
    changes = described(root / name, "lost", before - after)
    changes += described(root / name, "gained", after - before)
    assert not changes, "\n".join(changes)


def scopes(code):
    """How many variables each function has and captures. A clash of names would change that."""
    inner = [each for each in code.co_consts if isinstance(each, type(code))]
    return code.co_nlocals, len(code.co_freevars), [scopes(each) for each in inner]


@pytest.mark.parametrize("kind", REWRITES[:-1], ids=lambda kind: kind.__name__)
def test_a_rewrite_changes_the_text_and_not_the_program(root, kind):
    changed = 0
    for path in (root / "original").rglob("*.py"):
        old = path.read_bytes()
        new = (root / kind.__name__ / path.relative_to(root / "original")).read_bytes()
        changed += new != old
        if issubclass(kind, Layout):
            assert ast.dump(ast.parse(new)) == ast.dump(ast.parse(old)), path
        else:
            shapes = [scopes(compile(each, path, "exec")) for each in (old, new)]
            assert shapes[0] == shapes[1], path
    assert changed > len(CASES) / 2
