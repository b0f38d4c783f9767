"""Finds the user's own instructions, skills, agents and commands. `guard.gate.crossing` chooses."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from orchestrator.errors import ConfigError
from orchestrator.guard.gate import crossing
from orchestrator.text import some

log = logging.getLogger(__name__)


def find() -> dict[str, Path]:
    """Each one's real path, by its name below ~/.claude. One may replace a link in another."""
    named = os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude"
    folder, found, left_out = Path(named).expanduser().resolve(), {}, {}
    try:
        others = (path for path in folder.glob("*") if path.name not in crossing.USERS_OWN)
        private = [os.path.realpath(path) for path in others]
        for path in _candidates(folder):
            name, real = str(path.relative_to(folder)), Path(os.path.realpath(path))
            kind = "file" if real.is_file() else "skill" if (real / "SKILL.md").exists() else ""
            if (verdict := crossing.user_file(str(real), kind, private)).allowed:
                found[name] = real
            else:
                left_out[name] = verdict.reason
    except OSError as error:
        said = f"user_settings: cannot read {error.filename}: {error.strerror}."
        raise ConfigError(said) from None
    if left_out:
        log.warning("Left out of your own settings: %s.", some(left_out))
    if not found:
        log.warning(
            "user_settings is on, but %s has no CLAUDE.md, skill, agent or command.", folder
        )
    return found


def _candidates(folder: Path) -> Iterator[Path]:
    """Whole skills, and of all else the Markdown that Claude Code would read."""
    for top in (folder / name for name in crossing.USERS_OWN):
        for entry in sorted(top.glob("[!.]*")) if top.is_dir() else [top]:
            if top.name == "skills" and entry.is_dir():
                yield entry
                if (entry / "SKILL.md").exists():
                    yield from filter(Path.is_symlink, _markdown_below(entry))
            elif entry.is_dir():
                yield from _markdown_below(entry)
            elif entry.suffix == ".md" and os.path.lexists(entry):
                yield entry


def _markdown_below(folder: Path) -> Iterator[Path]:
    for here, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name[0] != ".")
        yield from (Path(here, name) for name in sorted(files) if name.endswith(".md"))
