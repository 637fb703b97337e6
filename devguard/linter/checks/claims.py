"""What a check is made of: the text that says where to run it, and what it claims there."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from devguard.linter.devices.analysis import Launch
from devguard.linter.devices.model import Need
from devguard.linter.findings import Finding
from devguard.linter.frameworks import Frameworks
from devguard.linter.semantic.modules import Module
from devguard.linter.semantic.values import Frame, Written
from devguard.linter.syntax import search
from devguard.linter.syntax.terms import Call, Store, With

Pick = Callable[[Module, Frameworks, list[int]], list[int]]


class Claim(NamedTuple):
    """With `needs`, it is a finding only if some way into the checked function leaves one unmet."""

    finding: Finding
    needs: tuple[Need, ...] | None = None
    launch: Launch | None = None  # the launch that it is about, for a fix
    made: Written | None = None  # the allocation, query or stream read that a guard would mend


def finding(
    code: str, frame: Frame, site: Call | Store | With, message: str, help: str, subject: str
) -> Finding:
    return Finding(code, frame.definition.id, frame.definition.span(site), message, help, subject)


class Trigger(NamedTuple):
    """A check runs on the units that have one of these words, or text of this shape."""

    roles: tuple[str, ...] = ()  # the last word of each name that the packs list under them
    words: tuple[str, ...] = ()  # attributes, or what is imported
    shape: Callable[[str], Iterator[int]] | None = None
    beside: tuple[str, ...] = ()  # the file must also have one of these pieces of text
    pick: Pick | None = None  # a closer look

    @staticmethod
    def also(*words: str) -> Pick:
        """Keeps the units that have one of these words too."""
        return lambda module, _, units: [
            unit for unit in units if any(unit in module.mentions(word) for word in words)
        ]

    @staticmethod
    def with_members(name: str) -> Pick:
        """Adds this method of each class that was found."""
        return lambda module, _, units: [
            *units,
            *(
                n
                for n, each in enumerate(module.units)
                if each.name == name and each.owner in units
            ),
        ]

    def _words(self, text: str, frameworks: Frameworks, known: set[str]) -> set[str]:
        """A common word such as `compile` counts only in a file that also names its package."""
        gated = frameworks.gated_words(*self.roles)
        present = {word for word in gated if word in text} if "*" in known else known & gated.keys()
        found = {
            word
            for word in present
            for package, module in gated[word]
            if package in text and (not module or module in known)
        }
        if "launchers" in self.roles:  # the project may define these itself
            found.update(word for word in frameworks.configured_words if word in text)
        return found | known.intersection(self.words)

    def fires(self, text: str, frameworks: Frameworks, known: set[str]) -> bool:
        """`known` has the file's attributes and imported words."""
        is_found = self._words(text, frameworks, known) or (self.shape and any(self.shape(text)))
        return bool(is_found) and (not self.beside or any(piece in text for piece in self.beside))

    def units(self, module: Module, frameworks: Frameworks, known: set[str]) -> list[int]:
        source = module.source
        if not self.fires(source.text, frameworks, known):
            return []
        words = self._words(source.text, frameworks, known)
        aliases = module.with_aliases(words) - words

        def is_ours(word: str, at: int) -> bool:
            """Not if the packs know it as something else, as they do `torch.compile`."""
            known = frameworks.roles(f"{search.receiver(source, at)}.{word}")
            return not known or not known.isdisjoint(self.roles) or word in (*self.words, *aliases)

        found = {
            unit
            for word in words | aliases
            for unit, offsets in module.mentions(word).items()
            if any(is_ours(word, at) for at in offsets)
        }
        found.update(module.units_at(self.shape(source.text)) if self.shape else ())
        return self.pick(module, frameworks, sorted(found)) if self.pick else sorted(found)
