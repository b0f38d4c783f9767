"""`diff`, `apply` and `rm`: what becomes of a run's changes."""

from __future__ import annotations

import io
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from orchestrator.cli import output
from orchestrator.cli.options import json_flag, run_argument, with_config, with_runs
from orchestrator.errors import OrchestratorError, SandboxError
from orchestrator.text import one_line, printable

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig
    from orchestrator.records.lookup import RunLookup, RunRecord
    from orchestrator.workspace.changes import Changes

_HELD_SHOWN = 50
_COLOURS = {"+": "green", "-": "red", "@": "cyan"}

message_option = click.option(
    "--message", "-m", metavar="TEXT", help="The commit's message. Default: the agent's own words."
)
include_held_flag = click.option(
    "--include-held", is_flag=True, help="Also take the changes that could run on this machine."
)
_unverified = click.option(
    "--unverified",
    is_flag=True,
    help="Go on though the audit trail does not vouch for the changes.",
)


@click.command()
@run_argument
@include_held_flag
@_unverified
@with_runs
def diff(store: RunLookup, run: str, include_held: bool, unverified: bool) -> None:
    """Print a run's changes as a patch for `git apply`."""
    from orchestrator.cli import caveats

    record, changes = load(store, run, unverified)
    if sys.stdout.isatty():
        _show(changes, include_held)
    else:
        changes.write_patch(sys.stdout.buffer, include_held=include_held)
        sys.stdout.flush()
    if not changes.files and caveats.is_whole(record):
        output.note("The run changed no files.")
    shown = [path for path in changes.files if include_held or path not in changes.held]
    _warn(caveats.of_patch(record, shown, include_held))
    list_held(changes, "Shown, but held" if include_held else "Held, and not shown")
    if changes.held and not include_held:
        output.note(f"To see them: orchestrator diff {one_line(run)} --include-held")


@click.command()
@run_argument
@include_held_flag
@click.option("--branch", metavar="NAME", help="Commit to this branch, and touch no file.")
@message_option
@click.option(
    "--to",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False),
    help="Apply to this folder instead of the run's workspace.",
)
@click.option(
    "--trust-filters",
    is_flag=True,
    help="With --branch, run the git filters that the repository's own settings name.",
)
@_unverified
@json_flag
@with_config
def apply(config: SandboxConfig, run: str, unverified: bool, as_json: bool, **how: Any) -> None:
    """Make a run's changes in your folder: all of them or, on a conflict, none."""
    from orchestrator.records.runs import RunStore

    _, changes = load(RunStore(config.records), run, unverified)
    paths, branch = changes.apply(**how), how["branch"]
    held = {} if how["include_held"] else dict(changes.held)
    if as_json:
        output.print_json({"applied": paths, "held": held, "branch": branch if paths else None})
        return
    for path in paths:
        output.result(one_line(path))
    count = f"{len(paths):,} file{'s' * (len(paths) != 1)}"
    if not paths:
        output.note("Nothing to apply.")
    else:
        output.note(f"Committed {count} to the branch {branch}." if branch else f"Applied {count}.")
    if held:
        list_held(changes, "Held, and not applied")
        output.note("Read them with `diff --include-held`; take them with `apply --include-held`.")


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@with_config
def rm(config: SandboxConfig, runs: tuple[str, ...]) -> None:
    """Delete runs: their changes, transcripts and audit trails."""
    from orchestrator.records.runs import RunStore

    store = RunStore(config.records)
    run_ids = dict.fromkeys(store.find(run).id for run in runs)
    for run_id in run_ids:
        store.remove(run_id)
        output.note(f"Removed run {run_id}.")
    try:
        store.sweep()
    except SandboxError as error:  # the runs are gone, as was asked
        output.note(one_line(str(error)), "yellow")


def load(store: RunLookup, run: str, unverified: bool) -> tuple[RunRecord, Changes]:
    """The run and its changes, once the user has been told what they may not expect of it."""
    from orchestrator.cli import caveats
    from orchestrator.workspace.changes import changes_of

    record = store.find(run)
    changes = changes_of(record, unverified=unverified)
    if unverified:
        output.note("These changes were not checked against the audit trail.", "yellow")
    if run == "last":
        _warn(caveats.of_last(record, changes, store))
    _warn(caveats.of_ending(record))
    return record, changes


def _warn(notes: Iterable[str]) -> None:
    """A note that cannot be worked out must not stop the command."""
    with suppress(OrchestratorError, OSError):
        for note in notes:
            output.note(one_line(note), "yellow")


def _show(changes: Changes, include_held: bool) -> None:
    """On a terminal the patch is spelt out, so that it cannot hide or rewrite its own lines."""
    with tempfile.TemporaryFile() as file:
        changes.write_patch(file, include_held=include_held)
        file.seek(0)
        for line in io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="\n"):
            click.secho(printable(line.removesuffix("\n")), fg=_COLOURS.get(line[0]))


def list_held(changes: Changes, heading: str) -> None:
    if changes.held:
        output.note(f"{heading}:", "yellow")
    for path, reason in list(changes.held.items())[:_HELD_SHOWN]:
        output.note(f"  {one_line(path)}: {reason}", "yellow")
    if len(changes.held) > _HELD_SHOWN:
        output.note(f"  and {len(changes.held) - _HELD_SHOWN:,} more", "yellow")
