"""Which files a folder stands for. Git is the judge of what is ignored."""

import os
import random
import subprocess

import pytest
from linter_support import BARE

from devguard.linter.driver.config import Configs
from devguard.linter.driver.discovery import Files

NAMES = ["a.py", "b_gen.py", "src/a.py", "src/b.py", "src/deep/a.py", "build/a.py", "x y/c.py"]
PATTERNS = [
    *("*", "!*/", "!*.py", "src/**", "!src/a.py", "build\\", "!", "[z-a]", "build/", "/a.py"),
    *("a.py", "!a.py", "**/deep", "src/*", "!deep/", "*_gen.py", "x\\ y", "[ab].py", "src/*/ "),
]


def git(*arguments, **options):
    return subprocess.run(["git", *arguments], capture_output=True, text=True, **options).stdout


@pytest.fixture
def checkout(project):
    git("init", check=True)
    project.write(dict.fromkeys(NAMES, BARE))
    return project


def found(path="."):
    return sorted(map(os.path.relpath, Files(Configs({})).named([path])))


def kept_by_git():
    ignored = git("check-ignore", "-z", "--stdin", input="\0".join(NAMES)).split("\0")
    return sorted({*NAMES} - {*ignored})


@pytest.mark.parametrize(
    "text", ["*\n!*/\n!*.py\n", "src/**\n!src/a.py\n", "build\\\n!\n[z-a]\n", "\ufeffbuild\r\n"]
)
def test_patterns_that_are_easy_to_misread(checkout, text):
    checkout.write({".gitignore": text.encode()})
    assert checkout.files() == kept_by_git()
    assert "src/a.py" in kept_by_git()


@pytest.mark.parametrize("tracked", [[], ["src/b.py"], ["a.py", "src/deep/a.py", "build/a.py"]])
def test_any_patterns_agree_with_git(checkout, tracked):
    git("add", *tracked)
    chance, answers = random.Random(len(tracked)), set()
    for _ in range(40):
        for name in (".gitignore", "src/.gitignore", ".git/info/exclude"):
            checkout.write({name: "\n".join(chance.sample(PATTERNS, chance.randrange(4)))})
        assert found() == kept_by_git()
        answers.add(tuple(found()))
    assert len(answers) > 8


def test_an_ignored_folder_is_checked_when_it_is_asked_for(checkout):
    checkout.write({".gitignore": "src/\n*_gen.py\n"})
    assert checkout.files() == ["a.py", "build/a.py", "x y/c.py"]
    assert checkout.files("src") == ["src/a.py", "src/b.py", "src/deep/a.py"]
    assert checkout.files("src/deep") == ["src/deep/a.py"]
    assert checkout.files("--no-respect-gitignore") == sorted(NAMES)


def test_a_nested_repository_has_its_own_patterns(checkout):
    git("init", "src", check=True)
    checkout.write({".gitignore": "b.py\n", "src/.gitignore": "a.py\n"})
    assert [each for each in found() if each.startswith("src")] == ["src/b.py"]


def test_the_variables_that_git_gives_a_hook(checkout, monkeypatch):
    git("add", "src/a.py")
    checkout.write({".gitignore": "a.py\n"})
    monkeypatch.setenv("GIT_DIR", ".git")
    monkeypatch.setenv("GIT_INDEX_FILE", ".git/index")
    assert found("src") == ["src/a.py", "src/b.py"]


def test_outside_a_repository_nothing_is_ignored(project):
    project.write({"a.py": BARE, ".gitignore": "*\n", "../.gitignore": "*\n"})
    os.rmdir(".git")
    assert project.files() == ["a.py"]


def test_without_git_nothing_is_ignored(checkout, monkeypatch):
    checkout.write({".gitignore": "*\n"})
    monkeypatch.setenv("PATH", "")
    assert found() == sorted(NAMES)
