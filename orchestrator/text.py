"""Makes untrusted text safe to show: it can be read, but cannot act on a terminal."""

import re
from collections.abc import Collection, Mapping

# C0 and C1 controls but tab and newline; line separators and the marks that reorder text;
# lone surrogates, which stand for the bytes of a file name that is not UTF-8.
_ACTIVE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_SHOWN = 8


def printable(text: str) -> str:
    """Spell out control characters, keeping newlines and tabs."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str, width: int | None = None) -> str:
    """Like `printable`, but on one line, and cut to `width` characters if that is given."""
    if width is not None and len(text) > width:
        text = text[: width - 1] + "…"
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def some(paths: Collection[str]) -> str:
    """The first few paths; from a mapping, each with its reason."""
    shown = [
        one_line(path, 120) + (f" ({one_line(paths[path])})" if isinstance(paths, Mapping) else "")
        for path in sorted(paths)[:_SHOWN]
    ]
    more = f" and {len(paths) - _SHOWN:,} more" if len(paths) > _SHOWN else ""
    return ", ".join(shown) + more


def quoted(value: object) -> str:
    """A hostile value, made short and plain enough for a reason."""
    return ascii(value[:80]) if isinstance(value, str) else f"a {type(value).__name__}"
