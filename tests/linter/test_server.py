"""The language server, through a real client."""

import asyncio
import re
import subprocess

import pytest
import pytest_asyncio
from linter_support import BARE, BARE_ROW, COMMAND, GUARD, KERNEL
from lsprotocol import types
from pytest_lsp import ClientServerConfig, client_capabilities

from devguard.cli import commands

pytestmark = pytest.mark.asyncio
CALLER = "import torch\nfrom .ops import run\n\ndef entry(x):\n    run(x)\n"
GUARDED_CALLER = CALLER.replace("    run(x)", f"    {GUARD}\n        run(x)")
LAUNCH = (BARE_ROW, "DG001")
EVERYWHERE = types.Range(types.Position(0, 0), types.Position(99, 0))


class Editor:
    def __init__(self, project, client):
        self.project, self.client, self.texts, self.version = project, client, {}, 0

    def id(self, name):
        return types.TextDocumentIdentifier(
            name if ":" in name else (self.project.root / name).as_uri()
        )

    def type(self, name, text):
        uri, self.version = self.id(name).uri, self.version + 1
        if name in self.texts:
            document = types.VersionedTextDocumentIdentifier(self.version, uri)
            change = types.TextDocumentContentChangeWholeDocument(text)
            self.client.text_document_did_change(
                types.DidChangeTextDocumentParams(document, [change])
            )
        else:
            document = types.TextDocumentItem(uri, "python", self.version, text)
            self.client.text_document_did_open(types.DidOpenTextDocumentParams(document))
        self.texts[name] = text

    def save_elsewhere(self, files):
        self.project.write(files)
        events = [
            types.FileEvent(self.id(name).uri, types.FileChangeType.Changed) for name in files
        ]
        self.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams(events))

    async def sees(self, name, *wanted):
        """Waits for diagnostics with these rows and codes."""
        for _ in range(1500):
            found = self.client.diagnostics.get(self.id(name).uri)
            places = found if found is None else [(d.range.start.line + 1, d.code) for d in found]
            if places == [*wanted]:
                return found
            await asyncio.sleep(0.01)
        pytest.fail(f"{places} is not {wanted}: {self.client.messages}")

    async def hover(self, name, row):
        where = types.HoverParams(self.id(name), types.Position(row - 1, 5))
        return (
            found := await self.client.text_document_hover_async(where)
        ) and found.contents.value

    async def actions(self, name, only=None):
        """What each action makes of the buffer, by title."""
        asked = types.CodeActionParams(self.id(name), EVERYWHERE, types.CodeActionContext([], only))
        found = await self.client.text_document_code_action_async(asked)
        return {
            each.title.removeprefix("devguard: "): edited(
                self.texts[name], *each.edit.changes.values()
            )
            for each in found
        }


def edited(text, edits):
    lines = re.findall(r"[^\n]*\n?", text)

    def offset(at):
        head = lines[at.line].encode("utf-16-le")[: 2 * at.character].decode("utf-16-le")
        return len("".join(lines[: at.line]) + head)

    for edit in reversed(edits):
        text = text[: offset(edit.range.start)] + edit.new_text + text[offset(edit.range.end) :]
    return text


@pytest_asyncio.fixture
async def editor(project, request):
    project.write({"lib/__init__.py": "", "lib/ops.py": BARE})
    client = await ClientServerConfig([*COMMAND, "server"]).start()
    client.feature(types.CLIENT_REGISTER_CAPABILITY)(lambda _: None)
    capabilities = client_capabilities("visual_studio_code")
    capabilities.workspace.did_change_watched_files.dynamic_registration = getattr(
        request, "param", True
    )
    await client.initialize_session(
        types.InitializeParams(capabilities, root_uri=project.root.as_uri())
    )
    yield Editor(project, client)
    await client.shutdown_session()
    await client.stop()


async def test_unsaved_text_is_checked_with_its_way_in(editor):
    editor.project.write({"lib/ops.py": "", "lib/api.py": CALLER})
    editor.type("lib/ops.py", BARE)
    (found,) = await editor.sees("lib/ops.py", LAUNCH)
    (call,) = (each.location for each in found.related_information)
    assert (call.uri, call.range.start.line) == (editor.id("lib/api.py").uri, 4)
    editor.type("lib/ops.py", "\n" + BARE)
    await editor.sees("lib/ops.py", (BARE_ROW + 1, "DG001"))
    editor.client.text_document_did_close(types.DidCloseTextDocumentParams(editor.id("lib/ops.py")))
    await editor.sees("lib/ops.py")
    editor.type("untitled:Untitled-1", BARE)
    await editor.sees("untitled:Untitled-1", LAUNCH)


async def test_a_caller_is_marked_and_guarding_it_clears_the_launch(editor):
    editor.type("lib/ops.py", BARE)
    editor.type("lib/api.py", CALLER + "\ndef second(x):\n    run(x)\n")
    mark, _ = await editor.sees("lib/api.py", (5, "DG001"), (8, "DG001"))
    assert mark.related_information[0].location.range.start.line == BARE_ROW - 1
    assert await editor.hover("lib/ops.py", 1) is None
    editor.type("lib/api.py", GUARDED_CALLER)
    await editor.sees("lib/api.py")
    await editor.sees("lib/ops.py")
    assert "guarded-by-callers: every way in is guarded" in await editor.hover(
        "lib/ops.py", BARE_ROW
    )


async def test_a_kernel_that_only_another_file_shows(editor):
    editor.project.write({"lib/tile.py": "import tilelang\n\nkernel = tilelang.compile(None)\n"})
    user = "from .tile import kernel\n\ndef f(x):\n    kernel(x)\n"
    editor.type("lib/user.py", user)
    await editor.sees("lib/user.py", (4, "DG001"))
    editor.type("lib/user.py", "\n" + user)
    await editor.client.wait_for_notification(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
    assert len(editor.client.diagnostics[editor.id("lib/user.py").uri]) == 1


async def test_fixes_are_those_of_the_command_line(editor):
    second = "\n\ndef second(x: torch.Tensor):\n    bump[(1,)](x, '😀\u2028')"
    source = (BARE + second).replace("\n", "\r\n")
    editor.type("lib/ops.py", source)
    (fixed,) = (await editor.actions("lib/ops.py", ["source.fixAll"])).values()
    one = (await editor.actions("lib/ops.py", ["quickfix"]))["Guard `bump` (DG001)"]
    _, last = await editor.sees("lib/ops.py", LAUNCH, (15, "DG001"))
    assert last.range.end.character == len(second.rpartition("\n")[2]) + 1
    editor.project.write({"lib/ops.py": source.encode()})
    editor.project.run("--fix")
    assert fixed == editor.project.read("lib/ops.py")
    editor.type("lib/ops.py", one)
    await editor.sees("lib/ops.py", LAUNCH)


async def test_suppress_here(editor):
    for before, after in [
        ("(x)", "(x)  # devguard: ignore[DG001]"),
        ("(x)  # devguard: ignore[DG008] why", "(x)  # devguard: ignore[DG001, DG008] why"),
        ('(x, """\n""", \\\n1)', '(x, """\n""", \\\n1)  # devguard: ignore[DG001]'),
    ]:
        editor.type("lib/ops.py", BARE.replace("](x)", "]" + before))
        await editor.sees("lib/ops.py", LAUNCH)
        text = (await editor.actions("lib/ops.py"))["Suppress DG001 here"]
        assert text == BARE.replace("](x)", "]" + after)
        editor.type("lib/ops.py", text)
        await editor.sees("lib/ops.py")


async def test_half_typed_text_keeps_the_last_answers(editor):
    editor.type("lib/api.py", GUARDED_CALLER)
    editor.type("lib/ops.py", BARE + "\ndef other(x):\n    bump[(2,)](x)\n")
    await editor.sees("lib/ops.py", (14, "DG001"))
    editor.type("lib/api.py", GUARDED_CALLER + "def half(")
    editor.type("lib/ops.py", "x = [\n" + editor.texts["lib/ops.py"])
    assert await editor.actions("lib/ops.py") == {}
    await asyncio.sleep(0.6)
    await editor.sees("lib/ops.py", (14, "DG001"))
    assert "`bump` is unguarded" in await editor.hover("lib/ops.py", 15)
    editor.type("lib/broken.py", BARE + "x = = 1\n")
    await editor.sees("lib/broken.py", (12, None), LAUNCH)


@pytest.mark.parametrize("editor", [True, False], ids=["watched", "polled"], indirect=True)
async def test_it_follows_other_files(editor, request):
    editor.type("lib/ops.py", BARE)
    await editor.sees("lib/ops.py", LAUNCH)
    await asyncio.sleep(0.5)
    save = editor.save_elsewhere if "watched" in request.node.name else editor.project.write
    save({"lib/api.py": GUARDED_CALLER})
    await editor.sees("lib/ops.py")


async def test_it_follows_the_config_and_the_baseline(editor):
    editor.type("lib/ops.py", BARE + "\ndef f(x):\n    vendor.go(x)\n\nimport vendor\n")
    await editor.sees("lib/ops.py", LAUNCH)
    editor.save_elsewhere({"devguard.toml": 'launchers = ["vendor.go"]'})
    await editor.sees("lib/ops.py", LAUNCH, (14, "DG001"))
    editor.save_elsewhere({"devguard.toml": "launchers = ["})
    message = await editor.client.wait_for_notification(types.WINDOW_SHOW_MESSAGE)
    assert "invalid TOML" in message.message
    editor.project.run("check", "--isolated", "--write-baseline", "known.json")
    editor.save_elsewhere({"devguard.toml": 'baseline = "known.json"'})
    await editor.sees("lib/ops.py")
    assert "unguarded, in the baseline" in await editor.hover("lib/ops.py", BARE_ROW)
    editor.save_elsewhere({"devguard.toml": 'exclude = ["ops.py"]'})
    editor.type("lib/new.py", BARE)
    await editor.sees("lib/new.py", LAUNCH)
    await editor.sees("lib/ops.py")


async def test_code_near_the_limits_fits_the_stack_of_its_thread(editor):
    editor.type(
        "lib/ops.py", KERNEL + "def f(x):\n    y = x" + ".f()" * 1200 + "\n    bump[(1,)](x)\n"
    )
    await editor.sees("lib/ops.py", (12, "DG001"))


async def test_it_ends_with_its_client_and_names_a_missing_extra(project, monkeypatch):
    assert subprocess.run([*COMMAND, "server"], input=b"", timeout=60).returncode == 1
    monkeypatch.setattr(commands, "find_spec", lambda name: None)
    assert "install the `lsp` extra" in project.run("server").err
