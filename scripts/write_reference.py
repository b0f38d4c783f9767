"""Rewrites the parts of the manual that are made from the code. `make docs` runs it."""

import re
from pathlib import Path
from typing import get_args

from orchestrator.config import SandboxConfig, reference
from orchestrator.config.base import Section, settings_of
from scripts import api_reference, command_reference

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- `make docs` writes everything below this line. -->\n"


def rows(model, prefix=""):
    """Each setting, and after it the keys of its table or tables."""
    for key, field in settings_of(model, prefix):
        default = f"`{value}`" if (value := reference.default(field)) else ""
        description = reference.description(field).replace("|", "\\|")
        yield key, f"| `{key}` | {default} | {description} |"
        for option in get_args(field.annotation):
            if isinstance(option, type) and issubclass(option, Section):
                yield from rows(option, f"{key}.")


def tables():
    current = None
    for key, row in sorted(rows(SandboxConfig), key=lambda each: "." in each[0]):
        section = key.partition(".")[0] if "." in key else ""
        if section != current:
            title = f"`[{section}]`" if section else "Top level"
            yield f"\n### {title}\n\n| Key | Default | Meaning |\n|---|---|---|"
            current = section
        yield row


def with_line_counts(text):
    def lines(*files):
        return f"{sum(len(file.read_bytes().splitlines()) for file in files):,}"

    text = re.sub(r"\(([./\w]+\.py)\) \d+", lambda at: f"({at[1]}) {lines(DOCS / at[1])}", text)
    guard = (DOCS.parent / "orchestrator/guard").rglob("*.py")
    return re.sub(r"(?<=`guard/`, which is )[\d,]+", lines(*guard), text)


def below_the_mark(name, lines):
    written = (DOCS / name).read_text().partition(MARK)[0]
    return {DOCS / name: written + MARK + "\n" + "\n".join(lines).strip() + "\n"}


def pages():
    return {
        **below_the_mark("reference/settings.md", tables()),
        **below_the_mark("reference/commands.md", command_reference.lines()),
        **below_the_mark("api.md", api_reference.lines()),
        DOCS / "config.schema.json": reference.schema(),
        DOCS / "security.md": with_line_counts((DOCS / "security.md").read_text()),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
