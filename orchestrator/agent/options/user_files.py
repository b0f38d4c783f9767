"""Finds the user's own instructions, skills, agents and commands. `guard.gate.crossing` chooses."""

import logging
import os
from pathlib import Path

from orchestrator.errors import ConfigError
from orchestrator.guard.gate import crossing
from orchestrator.text import some

log = logging.getLogger(__name__)


def find() -> dict[str, Path]:
    """Each one's real path, by its name below ~/.claude."""
    named = os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude"
    folder, found, left_out = Path(named).expanduser().resolve(), {}, {}
    try:
        paths = [folder / crossing.USER_INSTRUCTIONS]
        for kind in (folder / name for name in crossing.USER_FOLDERS):
            paths += sorted(kind.iterdir()) if kind.is_dir() else []
        for path in (path for path in paths if os.path.lexists(path) and path.name[0] != "."):
            name, real = str(path.relative_to(folder)), Path(os.path.realpath(path))
            kind_of = "skill" if (real / "SKILL.md").exists() else "file" if real.is_file() else ""
            verdict = crossing.user_file(str(real), str(folder), path.is_symlink(), kind_of)
            if verdict.allowed:
                found[name] = real
            else:
                left_out[name] = verdict.reason
    except OSError as error:
        raise ConfigError(
            f"user_settings: cannot read {error.filename}: {error.strerror}."
        ) from None
    if left_out:
        log.warning("Left out of your own settings: %s.", some(left_out))
    if not found:
        log.warning(
            "user_settings is on, but %s has no CLAUDE.md, skill, agent or command.", folder
        )
    return found
