"""`audit show`, `audit verify` and `audit key`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from orchestrator.cli import output
from orchestrator.cli.options import json_flag, run_argument, with_config
from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.text import one_line

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig
    from orchestrator.guard.trail import Event
    from orchestrator.records.runs import RunRecord

_COLUMNS = ("#", "UTC", "SEEN BY", "EVENT", "DECISION", "WHAT")
_STATES = {
    "complete": "Intact and complete",
    "running": "Intact so far",
    "crashed": "Intact but partial",
}


@click.group()
def audit() -> None:
    """Read and verify audit trails.

    RUN is an id, a unique prefix, `last`, or the path of a copy of a run's folder.
    """


@audit.command()
@run_argument
@json_flag
@with_config
def show(config: SandboxConfig, run: str, as_json: bool) -> None:
    """Print a run's events; with --json, whole and one to a line."""
    from orchestrator.records.soundness import require_trail
    from orchestrator.records.verify import read_events

    folder, record = _locate(config, run)
    if as_json:
        for event in read_events(folder):
            output.print_json(event)
    else:
        output.table(_COLUMNS, map(_row, read_events(folder)))
    if record:
        require_trail(folder, record.audit_hash)
    else:
        output.note("These events were not verified. `audit verify` does that.")


def _row(event: Event) -> tuple[object, ...]:
    from orchestrator.records.wording import summarise

    words, named = summarise(event), event["kind"] in ("tool.verdict", "network.request")
    what = one_line(f"{words.title} {words.detail}" if named else words.detail, 100)
    if words.decision not in ("", "allow"):
        what += f"  [{one_line(words.reason, 200)}]"
    return event["seq"], event["time"][11:23], event["source"], event["kind"], words.decision, what


@audit.command()
@run_argument
@click.option(
    "--key",
    "key_file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The public key of the host that ran it. Default: this host's.",
)
@json_flag
@with_config
def verify(config: SandboxConfig, run: str, key_file: Path | None, as_json: bool) -> None:
    """Check that a trail is as the host wrote it. Exits with 1 if it is not."""
    from orchestrator.records import keys, verify, wording

    folder, record = _locate(config, run)
    given = [keys.read_public_key(key_file)] if key_file else []
    run_id, last_hash = (record.id, record.audit_hash) if record else (None, None)
    verdict, head = verify.verify(folder, *given, run=run_id, last_hash=last_hash)
    if as_json:
        signed = {"events": 0, "run": None, "hash": None}
        signed |= {name: getattr(head, name) for name in signed if head}
        output.print_json({"state": verdict.by, "detail": verdict.reason, **signed})
    elif head:
        events = wording.count(head.events, "event")
        output.result(f"{_STATES[verdict.by]}: {events} of run {head.run}. {verdict.reason}")
    else:
        output.result(f"TAMPERED: {one_line(verdict.reason)}")
    if not verdict.allowed:
        raise OrchestratorError(
            f"The trail in {folder} does not verify. Restore it, or check which key signed it."
        )


@audit.command()
def key() -> None:
    """Print this host's public key, for `audit verify --key` on another machine."""
    from orchestrator.records.keys import public_pem, signing_key

    output.result(public_pem(signing_key()).decode().strip())


def _locate(config: SandboxConfig, run: str) -> tuple[Path, RunRecord | None]:
    """Only a name with a slash is a path, so that no folder here can stand in for a run."""
    from orchestrator.guard.trail import HEAD_FILE, TRAIL_FILE

    if "/" in run or run in (".", TRAIL_FILE):
        from orchestrator.records.verify import has_trail

        path = Path(run)
        folder = path.parent if path.name in (TRAIL_FILE, HEAD_FILE) else path
        if not has_trail(folder):
            raise ConfigError(f"{folder} holds no {TRAIL_FILE}. Give the path of a run's folder.")
        return folder, None

    from orchestrator.records.runs import RunStore

    record = RunStore(config.records).find(run)
    record.require_folder()
    return record.folder, record
