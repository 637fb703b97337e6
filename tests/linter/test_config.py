import pytest
from linter_support import BARE, KERNEL

TWO_RULES = KERNEL + (
    'def run(x):\n    out = torch.empty(8, device="cuda:0")\n    bump[(1,)](x, out)\n'
)


def codes(project, *arguments):
    return sorted(code for _, _, code in project.findings(*arguments))


@pytest.mark.parametrize(
    ("config", "flags", "wanted"),
    [
        ("", [], ["DG001", "DG004"]),
        ('select = ["DG004"]', [], ["DG004"]),
        ('ignore = ["DG001"]', [], ["DG004"]),
        ('select = ["DG001"]\nignore = ["DG"]', [], ["DG001"]),
        ('ignore = ["DG001"]', ["--select", "DG001"], ["DG001"]),
        ('ignore = ["DG001"]', ["--ignore", "DG004,DG003"], []),
        ('select = ["DG004"]', ["--extend-select", "DG001"], ["DG001", "DG004"]),
        ('ignore = ["ALL"]', ["--isolated"], ["DG001", "DG004"]),
        ('per-file-ignores = {"lib/*.py" = ["DG001"]}', [], ["DG004"]),
        ('per-file-ignores = {"tests/**" = ["DG001"]}', [], ["DG001", "DG004"]),
        # A fixed device is wrong for every rank but the first.
        ('device-set-by-caller = ["lib"]', [], ["DG004"]),
    ],
)
def test_rule_selection(project, config, flags, wanted):
    project.write({"lib/ops.py": TWO_RULES})
    project.configure(config)
    assert codes(project, *flags) == wanted


def test_the_nearest_config_wins(project):
    project.write({"a.py": BARE, "inner/b.py": BARE, "plain/c.py": BARE})
    project.write({"inner/pyproject.toml": "[tool.devguard]\n", "plain/pyproject.toml": ""})
    project.configure('ignore = ["DG001"]')
    assert project.files() == ["inner/b.py"]


def test_config_may_have_a_bom_and_crlf(project):
    project.write({"a.py": BARE})
    project.write({"pyproject.toml": b'\xef\xbb\xbf[tool.devguard]\r\nignore = ["DG001"]\r\n'})
    assert project.findings() == []


def test_excludes(project):
    project.write({"a.py": BARE, "old/b.py": BARE, ".venv/c.py": BARE, "x/old_d.py": BARE})
    project.configure('exclude = ["old", "old_*.py"]')
    assert project.files() == ["a.py"]
    assert project.files("old/b.py") == ["old/b.py"]
    assert project.files("--force-exclude", "old/b.py") == []
    assert project.files("--extend-exclude", "a.py") == []


def test_a_package_named_like_a_build_folder_is_checked(project):
    project.write({"lib/__init__.py": "", "lib/dist/__init__.py": BARE, "dist/a.py": BARE})
    assert project.files() == ["lib/dist/__init__.py"]


def test_gitignore(project):
    project.write(dict.fromkeys(("a.py", "made/b.py", "sub/c_gen.py", "sub/d_gen.py"), BARE))
    project.write({".gitignore": "made/\n*_gen.py\n", "sub/.gitignore": "!d_gen.py\n"})
    assert project.files() == ["a.py", "sub/d_gen.py"]
    assert project.files("made") == ["made/b.py"]
    assert len(project.files("--no-respect-gitignore")) == 4


def test_extra_guards(project):
    body = """
        from vendor.scope import pinned

        def by_context(x):
            with pinned(x):
                bump[(1,)](x)

        @pinned
        def by_decorator(x):
            bump[(1,)](x)
    """
    project.write({"body": body})
    project.write({"ops.py": KERNEL + project.read("body")})
    assert codes(project) == ["DG001", "DG001"]
    project.configure('guards = ["vendor.scope.pinned"]')
    assert codes(project) == []


@pytest.mark.parametrize("name", ["lib.ops._native.dequantize", "_native.dequantize", "dequantize"])
def test_a_ctypes_function_as_a_launcher(project, name):
    source = 'import ctypes\n_native = ctypes.CDLL("x.so")\ndef f(x):\n    _native.dequantize(x)\n'
    project.write({"lib/__init__.py": "", "lib/ops.py": source})
    project.configure(f'launchers = ["{name}"]\noutput-format = "concise"')
    assert project.run("check").out.startswith("lib/ops.py:4:5: DG001")


@pytest.mark.parametrize("name", ["lib.native.dequantize", "native.dequantize"])
def test_extra_launchers(project, name):
    native = 'import ctypes\n\ndequantize = ctypes.CDLL("x.so").cdequantize\n'
    user = "from .native import dequantize as go\n\ndef run(x):\n    go(x.data_ptr())\n"
    project.write({"lib/__init__.py": "", "lib/native.py": native, "lib/ops.py": user})
    assert project.findings() == []
    project.configure(f'launchers = ["{name}"]')
    assert project.findings() == [("lib/ops.py", 4, "DG001")]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("colour = true", "unknown key `colour`"),
        ('select = ["DG999"]', "unknown rule code `DG999`"),
        ('select = "DG001"', "`select` must be a list of strings"),
        ("strict = 1", "`strict` must be true or false"),
        ('guards = ["not a name"]', "is not a dotted name"),
        ('fix-guard = "guard"', "`fix-guard` must look like"),
        ("select = [", "invalid TOML"),
    ],
)
def test_bad_config_is_one_line(project, config, cause):
    project.configure(config)
    status, out, err = project.run("check")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "pyproject.toml" in err
    assert cause in err
