"""Words for a run's commit: the agent's own commit messages, or else what it said at its end.

They come from the audit trail, and are the container's. So they leave only defused and without
secrets.
"""

import re
import textwrap
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from orchestrator.config.policy import PolicySettings
from orchestrator.errors import ConfigError
from orchestrator.guard.forge_text import defused
from orchestrator.guard.policy.redaction import Redactor
from orchestrator.records.verify import read_events
from orchestrator.workspace.delivery.secrets import without_secrets

_SUBJECT = 72
_BODY = 8000
_TELLING_WORDS = 4  # "All done." says less than the prompt does
_MARKUP = re.compile(r"^[#>*\s-]+|\*\*")
_SENTENCE_END = re.compile(r"(?<=[.!:])\s")


def for_commit(runs: Sequence[Path], given: str | None) -> str:
    """For the work of these runs, oldest first. The user's own message stays as it is."""
    if given is not None and (not given.strip() or "\0" in given):
        raise ConfigError(
            "The commit message is empty, or holds a NUL. Write one, or leave it out."
        )
    return f"{(given or _drawn(runs)).strip()}\n\nSandbox-Run: {runs[-1].name}\n"


def summary(runs: Sequence[Path]) -> str:
    """What their agents said at their ends. It is not defused."""
    return _safe("\n\n".join(filter(None, (_said(run, "agent.result", "result") for run in runs))))


def time_of(run: Path) -> str:
    """When it ended, as git takes a time. For a run that has not, now."""
    ends = [datetime.fromisoformat(each["time"]) for each in read_events(run, "run.ended")]
    moment = (ends[-1] if ends else datetime.now()).astimezone()
    return f"@{moment.timestamp():.0f} {moment:%z}"


def _drawn(runs: Sequence[Path]) -> str:
    """A subject, and whatever more there is to say."""
    said = "\n\n".join(text for run in runs for text in _messages(run))
    subject, _, body = _safe(said).strip().partition("\n")
    if len(subject) > _SUBJECT:
        body = f"{subject}\n{body}"
        subject = textwrap.shorten(subject, _SUBJECT, placeholder="…").removeprefix("…")
    body = body.strip()
    body = body if len(body) <= _BODY else f"{body[:_BODY]}…"
    subject = subject or f"Apply sandbox run {runs[-1].name}"
    return defused(f"{subject}\n\n{body}".strip())


def _messages(run: Path) -> list[str]:
    own = [
        text for event in read_events(run, "agent.commits") for text in event["data"]["messages"]
    ]
    if own:
        return own
    result = _said(run, "agent.result", "result")
    subject = _opening(result)
    if len(subject.split()) < _TELLING_WORDS:
        subject = _opening(_said(run, "agent.prompt", "prompt")) or subject
    return (
        [subject if result.rstrip(".") == subject else f"{subject}\n\n{result}"] if subject else []
    )


def _opening(text: str) -> str:
    line = _MARKUP.sub("", text.strip().partition("\n")[0])
    return _SENTENCE_END.split(line, maxsplit=1)[0].rstrip(".: \r")


def _said(run: Path, kind: str, field: str) -> str:
    found = [event["data"].get(field) for event in read_events(run, kind) if event["kind"] == kind]
    return found[-1].strip() if found and isinstance(found[-1], str) else ""


def _safe(text: str) -> str:
    return without_secrets(text, Redactor(PolicySettings()))  # the trail has applied the policy's
