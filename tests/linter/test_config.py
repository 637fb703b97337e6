import ntpath
import subprocess
from types import SimpleNamespace

import pytest
from linter_support import BARE, COMMAND, KERNEL, REPOSITORY

from devguard.linter.driver import config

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
        ("", ["--per-file-ignores", "lib:DG001,lib:DG004"], []),
        ("", ["--device-set-by-caller", "lib"], ["DG004"]),
        ('select = ["DG004"]', ["--config", "select = ['DG001']"], ["DG001"]),
        ("", ["--config", "select = ['DG001']", "--select", "DG004"], ["DG004"]),
        ("", ["--isolated", "--config", "ignore=['DG001']", "--config", "strict=true"], ["DG004"]),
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


@pytest.mark.parametrize(
    "text", ['ignore = ["DG001"]\n', '[tool.devguard]\nignore = ["DG001"]\n[tool.other]\n']
)
@pytest.mark.parametrize("name", ["devguard.toml", ".devguard.toml", "ci/a=b.toml"])
def test_a_config_file_of_its_own(project, name, text):
    project.write({"ops.py": TWO_RULES, name: text})
    project.configure("")
    assert codes(project, "--config", name) == ["DG004"]
    assert codes(project) == (["DG001", "DG004"] if "/" in name else ["DG004"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--config", "gone.toml"], "gone.toml: cannot read"),
        (["--config", "typo.toml"], "typo.toml: unknown key `ignroe`"),
        (["--config", "typo.toml", "--config", "gone.toml"], "one file at most"),
        (["--config", "output-format=json"], "neither a file nor TOML"),
        (["--config", "strict=1"], "--config: `strict` must be true or false"),
        (["--guards", "not a name"], "--guards: `not a name` is not a dotted name"),
        (["--per-file-ignores", "DG001"], "expected GLOB:CODE"),
        (["--per-file-ignores", "a:DG999"], "--per-file-ignores: unknown rule code `DG999`"),
    ],
)
def test_a_bad_option_is_one_line(project, flags, cause):
    project.write({"typo.toml": 'ignroe = ["DG001"]'})
    status, out, err = project.run("check", *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_every_key_has_a_flag_and_is_in_the_manual(project):
    usage = subprocess.check_output([*COMMAND, "check", "--help"], text=True).split()
    manual = (REPOSITORY / "docs/configuration.md").read_text()
    for key in (name.replace("_", "-") for name in config.KEYS):
        assert {f"--{key}", f"--{key},"} & {*usage}
        assert f"`{key}`" in manual


def test_patterns_on_the_command_line_start_from_the_working_folder(project, monkeypatch):
    project.write({"lib/old/a.py": BARE, "lib/b.py": BARE})
    project.configure("")
    monkeypatch.chdir("lib")
    for flags in (
        "--exclude=old/a.py",
        "--per-file-ignores=old/*:DG",
        "--config=exclude=['old/*']",
    ):
        assert project.files(flags) == ["lib/b.py"]


def test_a_path_on_another_drive(monkeypatch):
    monkeypatch.setattr(config, "os", SimpleNamespace(path=ntpath, sep="\\"))
    settings = config.Config("C:\\work")
    assert config.relative("C:\\lib\\a.py", settings.root) == "../lib/a.py"
    assert config.relative("D:\\lib\\a.py", settings.root) == "D:/lib/a.py"
    assert settings.matches("D:\\lib\\a.py", ("lib",))
    assert settings.matches("D:\\lib\\a.py", ("D:\\lib\\*",))
    assert not settings.matches("D:\\lib\\a.py", ("tests",))


@pytest.mark.parametrize(
    "rest",
    [
        *("", " the engine sets it", ": see DG001's page", " -- why", " (why not)", "  # DG004"),
        *("[DG001]", " [DG001] why", "[ DG001, ]", "[DG001]: why", "[*]"),
    ],
)
def test_a_suppression_that_the_first_release_took(project, rest):
    project.write({"ops.py": f"{BARE.rstrip()}  # devguard: ignore{rest}\n"})
    assert codes(project) == []


@pytest.mark.parametrize(
    "comment",
    [
        *(f"devguard: ignore{each}" for each in ("(DG004)", " DG004", ": DG004", "=DG004", " dg4")),
        *(f"devguard: ignore{each}" for each in ("[DG001", "[]", " (DG001)", "{DG001}", ": [why]")),
        *(
            f"devguard: ignore{each}"
            for each in ("-next-line", "d", " unguarded-launch", "[dg001]")
        ),
        *("devguard: ignroe[DG001]", "devguard: disable", "devguard ignore[DG001]"),
        *("devguard: IGNORE", "devguard: allow DG001", "devguard: DG001"),
    ],
)
def test_a_malformed_suppression_silences_nothing(project, comment):
    project.write({"ops.py": f"{BARE.rstrip()}  # {comment}\n"})
    assert codes(project) == ["DG001", "DG008"]


def test_a_comment_about_devguard_is_no_suppression(project):
    project.write({"ops.py": "# devguard: see the wiki\n# devguard ignores DG001 in kernels\n"})
    assert codes(project) == []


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
