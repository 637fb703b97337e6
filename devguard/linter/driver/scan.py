"""Searches a file's text once: for the words of the index, and for work for any rule."""

from hashlib import sha256

from devguard.linter.checks import all_checks
from devguard.linter.checks.claims import Trigger
from devguard.linter.devices.kernels import MAKERS
from devguard.linter.errors import SourceError
from devguard.linter.frameworks import Frameworks
from devguard.linter.semantic.files import Record, read_bytes, stamp
from devguard.linter.semantic.modules import Module
from devguard.linter.semantic.names import GUARD_COPY
from devguard.linter.syntax import search
from devguard.linter.syntax.source import decode, with_lf
from devguard.linter.syntax.terms import Attr, Import

KERNELS = Trigger(roles=(*MAKERS, "launchers"))
_LAUNCHES = (KERNELS, Trigger(shape=search.indexed_calls))


def scan(
    path: str, frameworks: Frameworks, old: Record | None, unsaved: bytes | None, is_reference: bool
) -> Record:
    record = Record(stamp(path) if unsaved is None else None)
    try:
        data = read_bytes(path, unsaved)
        record = Record(record.stamp, sha256(data).digest(), len(data))
        if old and old.digest == record.digest:
            return old._replace(stamp=record.stamp)
        if is_reference:
            return _from_trees(
                Module(path, lambda: data, frameworks), _searched(record, data, frameworks)
            )
        return _searched(record, data, frameworks)
    except SourceError as error:
        return record._replace(error=(error.cause, error.row))


def _searched(record: Record, data: bytes, frameworks: Frameworks) -> Record:
    error = None
    try:
        text = decode(data)
    except SourceError as undecodable:
        text, error = with_lf(data.replace(b"\0", b"")).decode("latin-1"), undecodable
    found = search.words_of(text)
    known = set[str]().union(*found)
    may_launch = any(each.fires(text, frameworks, known) for each in _LAUNCHES)
    if error and may_launch:
        raise error
    triggers = (each for check in all_checks() for each in check.TRIGGERS)
    is_triggered = (
        may_launch
        or search.SUPPRESSION in text
        or any(each.fires(text, frameworks, known) for each in triggers)
    )
    imported, attributes, modules = map(" ".join, found)
    flags = is_triggered and not error, may_launch, GUARD_COPY in text
    unread = _unread(data, known, frameworks)
    return Record(*record[:3], imported, attributes, modules, *flags, unread)


def _unread(data: bytes, known: set[str], frameworks: Frameworks) -> tuple[str, ...]:
    titles = frameworks.tables["unread"]
    module = Module("", lambda: data, frameworks)
    return tuple(
        titles[word]
        for word in titles
        if word in known
        and any(
            isinstance(term, Import) and term.module.partition(".")[0] == word
            for unit in module.mentions(word).keys() & module.mentions("import")
            for definition in module.definitions(unit)
            for term in definition.scope.users
        )
    )


def _from_trees(module: Module, record: Record) -> Record:
    """For the reference mode: the index also gets every word that the syntax trees have."""
    imported, attributes = {*record.imported.split()}, {*record.attributes.split()}
    for unit in range(len(module.units)):
        for definition in module.definitions(unit):
            for term in definition.scope.users:
                if isinstance(term, Attr):
                    attributes.add(term.name)
                elif isinstance(term, Import):
                    imported.add(term.name)
    return record._replace(
        imported=" ".join(imported), attributes=" ".join(attributes), is_triggered=True
    )
