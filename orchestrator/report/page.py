"""Renders a page on which untrusted text stays text.

Three things see to that: every value is escaped, controls and the marks that reorder text are
spelt out, and the page's own policy allows no script, no request and no style but its own.
"""

import base64
import functools
import hashlib
import json

import jinja2
from markupsafe import Markup

from orchestrator.records import wording
from orchestrator.text import one_line, printable

_TONES = {
    **dict.fromkeys(["done", "allow", "complete", "kept", "verified"], "good"),
    **dict.fromkeys(["deny", "tampered", "failed", "check_failed", "sandbox_failed"], "bad"),
}


def render(template: str, **values: object) -> str:
    style = _pages().get_template("style.css").render()
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    return _pages().get_template(template).render(values, style=Markup(style), policy=policy)


@functools.cache
def _pages() -> jinja2.Environment:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_inert,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {
        "money": wording.money,
        "duration": wording.duration,
        "counted": wording.count,
        "size": wording.size,
        "one_line": lambda value, width=None: one_line(str(value), width),
        "indented": lambda value: json.dumps(value, indent=2, ensure_ascii=False),
        "tone": lambda word: _TONES.get(word, "warn"),
    }
    return pages


def _inert(value: object) -> object:
    return value if isinstance(value, Markup) else printable(str(value))
