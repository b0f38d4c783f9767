"""Rewrites the parts of the manual that are made from the code. `make docs` runs it."""

import re
from collections import defaultdict
from pathlib import Path
from typing import get_args

from orchestrator.config import SandboxConfig, reference
from orchestrator.config.base import Section, settings_of
from orchestrator.config.credential import CredentialSource
from scripts import api_reference, command_reference

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- `make docs` writes everything below this line. -->\n"
SOURCE_KEYS = CredentialSource.model_fields.keys()


def item(key, field, more=""):
    default = f" (`{value}`)" if (value := reference.default(field)) else ""
    return f"- `{key}`{default}: {reference.description(field)}{more}"


def items(model, prefix=""):
    """Each setting, and after it the keys of its table. Those that repeat are described once."""
    for key, field in settings_of(model, prefix):
        if issubclass(model, CredentialSource) and key.removeprefix(prefix) in SOURCE_KEYS:
            continue
        kinds = [each for each in get_args(field.annotation) if isinstance(each, type)]
        is_secret = any(issubclass(each, CredentialSource) for each in kinds)
        yield key, item(key, field, " See [credentials](#credentials)." * is_secret)
        for kind in kinds:
            if issubclass(kind, Section) and key != "environment.setup.rules":  # as network.rules
                yield from items(kind, f"{key}.")


def settings():
    sections = defaultdict(list)
    for key, line in items(SandboxConfig):
        sections[f"`[{key.partition('.')[0]}]`" if "." in key else "Top level"].append(line)
    sections["Credentials"] = [
        'Give one source, as in `credential = { env = "TOKEN" }`.\n',
        *(item(*each) for each in settings_of(CredentialSource)),
    ]
    for title, lines in sections.items():
        yield from (f"\n### {title}\n", *lines)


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
        **below_the_mark("reference/settings.md", settings()),
        **below_the_mark("reference/commands.md", command_reference.lines()),
        **below_the_mark("api.md", api_reference.lines()),
        DOCS / "config.schema.json": reference.schema(),
        DOCS / "security.md": with_line_counts((DOCS / "security.md").read_text()),
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
