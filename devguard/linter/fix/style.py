"""The project's settings for ruff, isort and black, as far as new lines must keep to them."""

from typing import Any, NamedTuple


class Style(NamedTuple):
    line_length: int = 88
    quote: str = '"'
    force_single_line: bool = False
    force_sort_within_sections: bool = False
    lines_between_types: int = 0
    first_party: tuple[str, ...] = ()
    third_party: tuple[str, ...] = ()


def style_of(tools: dict[str, Any], ruff: dict[str, Any]) -> Style:
    isort = {key.replace("_", "-"): value for key, value in tools.get("isort", {}).items()}
    isort |= ruff.get("isort", {}) | ruff.get("lint", {}).get("isort", {})
    is_google = isort.get("profile") == "google"
    return Style(
        int(ruff.get("line-length") or tools.get("black", {}).get("line-length") or 88),
        "'" if ruff.get("format", {}).get("quote-style") == "single" else '"',
        bool(isort.get("force-single-line", is_google)),
        bool(isort.get("force-sort-within-sections", is_google)),
        int(isort.get("lines-between-types", 0)),
        tuple(isort.get("known-first-party", ())),
        tuple(isort.get("known-third-party", ())),
    )
