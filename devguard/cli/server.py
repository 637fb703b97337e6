"""`devguard server`: the language server's requests, and the order in which work is done.

One thread does all the analysis. An edit first gets a quick look at its own buffer. When typing
stops, every buffer gets a thorough one, which gives way as soon as anything else is asked for.
"""

import asyncio
import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path
from pygls.workspace import TextDocument

from devguard import __version__
from devguard.cli.editor import FIX_ALL, Page, moved_calls
from devguard.linter.driver.session import Report, Session
from devguard.linter.driver.workspace import Workspace
from devguard.linter.errors import DevguardError

_QUIET_SECONDS = 0.3
_POLL_SECONDS, _POLL_SHARE = 2.0, 50  # looking for changes on disk takes a fiftieth of the time
_STACK_BYTES = 64 << 20  # for the deepest code that `limits.py` allows
_WATCHED = "**/{*.py,*.ipynb,*.toml,*.json,.gitignore}"


class _GaveWay(Exception):
    pass


class Server(LanguageServer):
    def __init__(self, new_workspace: Callable[[], Workspace]) -> None:
        # pygls splits lines on more than the protocol does, so it must not apply partial changes.
        super().__init__("devguard", __version__, types.TextDocumentSyncKind.Full)
        self._session, self._thread = Session(new_workspace), ThreadPoolExecutor(1)
        self._edited: set[str] = set()
        self._requests = 0
        self._wake = asyncio.Event()
        self._reports: dict[str, Report] = {}
        self._published: dict[str, object] = {}
        self._complaint = ""
        self.is_shut_down = False

    def _pause(self, for_requests: bool) -> None:
        if self._edited or (for_requests and self._requests):
            raise _GaveWay

    def _path(self, uri: str) -> str | None:
        """A buffer with no name yet counts as a script in the workspace."""
        if uri.startswith("untitled:"):
            return os.path.join(self.workspace.root_path or os.getcwd(), f"{hash(uri)}.py")
        path = to_fs_path(uri) if uri.startswith("file:") else None
        return os.path.abspath(path) if path and not os.path.isdir(path) else None

    def _buffers(self) -> dict[str, TextDocument]:
        documents = (d for d in self.workspace.text_documents.values() if _is_python(d))
        return {path: each for each in documents if (path := self._path(each.uri))}

    async def _ask[Answer](self, work: Callable[[str], Answer], path: str) -> Answer | None:
        texts = {each: document.source for each, document in self._buffers().items()}

        def job() -> Answer | None:
            self._session.update(texts)
            return work(path) if path in texts else None

        try:
            return await asyncio.wrap_future(self._thread.submit(job))
        except _GaveWay:
            raise
        except Exception as error:  # the server goes on, and tries again after the next change
            is_ours = not isinstance(error, DevguardError)
            message = f"devguard: not checked, because of an error: {error!r}" if is_ours else error
            if self._complaint != (message := str(message)):
                self._complaint = message
                self.window_show_message(types.ShowMessageParams(types.MessageType.Error, message))
            return None

    def _page(self, path: str | None) -> Page | None:
        """None while the last report is of an older text."""
        document, report = self._buffers().get(path or ""), self._reports.get(path or "")
        if not (path and document and report and report.text == document.source):
            return None
        return Page(path, document.uri, report, self.workspace.position_codec)

    def _publish(self, path: str, report: Report | None) -> None:
        if not report or path not in self._buffers():
            return
        self._complaint = ""
        if report.calls is None:
            report = report._replace(calls=moved_calls(self._reports.get(path), report.text))
        self._reports[path] = report
        if page := self._page(path):
            version, found = self._buffers()[path].version, page.diagnostics()
            if self._published.get(path) != (version, found):
                self._published[path] = version, found
                message = types.PublishDiagnosticsParams(page.uri, found, version)
                self.text_document_publish_diagnostics(message)

    async def _is_woken(self, seconds: float | None) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._wake.wait(), seconds)
        return self._wake.is_set()

    async def work(self, is_watched: bool) -> None:
        thorough = partial(self._session.thorough, pause=lambda: self._pause(for_requests=True))
        while True:
            self._wake.clear()
            while self._edited:
                path = self._edited.pop()
                self._publish(path, await self._ask(self._session.quick, path))
                self._thread.submit(self._session.tidy, is_idle=False)
            if await self._is_woken(_QUIET_SECONDS):
                continue
            start = time.monotonic()
            with suppress(_GaveWay):
                self._thread.submit(self._session.reread)
                for path in self._buffers():
                    self._publish(path, await self._ask(thorough, path))
                seconds = max(_POLL_SECONDS, _POLL_SHARE * min(time.monotonic() - start, 0.5))
                self._thread.submit(self._session.tidy, is_idle=True)
                await self._is_woken(None if is_watched else seconds)

    def changed(self, params: Any) -> None:
        if path := self._path(params.text_document.uri):
            self._edited.add(path)
        self._wake.set()

    def saved(self, _: object) -> None:
        self._wake.set()

    def closed(self, params: types.DidCloseTextDocumentParams) -> None:
        uri = params.text_document.uri
        self._reports.pop(self._path(uri) or "", None)
        self._published.pop(self._path(uri) or "", None)
        self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))
        self._wake.set()

    def hover(self, params: types.HoverParams) -> types.Hover | None:
        """While the buffer is half typed, a line that has not changed keeps its answer."""
        path = self._path(params.text_document.uri) or ""
        document, report = self._buffers().get(path), self._reports.get(path)
        if not (document and report):
            return None
        page = Page(path, document.uri, report, self.workspace.position_codec)
        return page.hover(params.position.line + 1, document.source)

    async def actions(self, params: types.CodeActionParams) -> list[types.CodeAction]:
        path, kinds = self._path(params.text_document.uri), params.context.only
        wants_all = any(f"{FIX_ALL}.".startswith(f"{kind}.") for kind in kinds or ())
        self._requests += 1
        try:
            if path and not self._page(path):  # as when it is saved straight after an edit
                self._publish(path, await self._ask(self._session.quick, path))
            if not (page := self._page(path)) or not (wants_all or page.within(params.range)):
                return []
            # An editor asks whenever the cursor moves, so typing comes first.
            fixes = partial(
                self._session.fixes, pause=int if wants_all else lambda: self._pause(False)
            )
            fixed, edits = await self._ask(fixes, page.path) or ([], ())
        except _GaveWay:
            return []
        finally:
            self._requests -= 1
        found = page.actions(params.range, fixed, edits) if self._page(path) else []
        return [
            a for a in found if not kinds or any(f"{a.kind}.".startswith(f"{k}.") for k in kinds)
        ]

    async def started(self, _: object) -> None:
        workspace = self.client_capabilities.workspace
        watching = workspace and workspace.did_change_watched_files
        if is_watched := bool(watching and watching.dynamic_registration):
            watchers = [types.FileSystemWatcher(_WATCHED)]
            options = types.DidChangeWatchedFilesRegistrationOptions(watchers)
            watch = types.Registration("files", types.WORKSPACE_DID_CHANGE_WATCHED_FILES, options)
            self.client_register_capability(types.RegistrationParams([watch]))
        gc.freeze()
        await self.work(is_watched)

    def stopped(self, _: object) -> None:
        self.is_shut_down = True


def _is_python(document: TextDocument) -> bool:
    is_script = document.language_id == "python" and not document.uri.endswith(".ipynb")
    return is_script or document.uri.endswith(".py")


def serve(new_workspace: Callable[[], Workspace]) -> int:
    threading.stack_size(_STACK_BYTES)
    server = Server(new_workspace)
    kinds = types.CodeActionOptions([types.CodeActionKind.QuickFix, FIX_ALL])
    features: dict[str, Callable[..., object]] = {
        types.INITIALIZED: server.started,
        types.SHUTDOWN: server.stopped,
        types.TEXT_DOCUMENT_DID_OPEN: server.changed,
        types.TEXT_DOCUMENT_DID_CHANGE: server.changed,
        types.TEXT_DOCUMENT_DID_SAVE: server.saved,
        types.WORKSPACE_DID_CHANGE_WATCHED_FILES: server.saved,
        types.TEXT_DOCUMENT_DID_CLOSE: server.closed,
        types.TEXT_DOCUMENT_HOVER: server.hover,
    }
    for name, handler in features.items():  # pygls marks a handler, which a method does not allow
        server.feature(name)(partial(handler))
    server.feature(types.TEXT_DOCUMENT_CODE_ACTION, kinds)(partial(server.actions))
    with open(sys.stdout.fileno(), "wb", closefd=False) as out:  # pygls closes what it is given
        server.start_io(stdout=out)
    return int(not server.is_shut_down)
