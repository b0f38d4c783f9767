"""`push`: a run's screened patch as a branch of the remote, and as a pull request."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from orchestrator.cli import output
from orchestrator.cli.changes import include_held_flag, list_held, load, message_option
from orchestrator.cli.options import json_flag, run_argument, with_config
from orchestrator.text import one_line

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig


@click.command()
@run_argument
@click.option("--branch", metavar="NAME", required=True, help="A new branch, or this run's own.")
@click.option("--pr", is_flag=True, help="Open a pull or merge request, or bring it up to date.")
@click.option(
    "--base",
    metavar="NAME",
    help="What to merge into. Default: the run's branch, or else the default one.",
)
@click.option("--remote", metavar="NAME|URL", help="Default: the run's URL, or else origin.")
@message_option
@click.option("--note", metavar="TEXT", help='Your own words for the pull request: "Closes #12".')
@click.option(
    "--allow-failed", is_flag=True, help="Push a run that failed. A new pull request is a draft."
)
@include_held_flag
@json_flag
@with_config
def push(config: SandboxConfig, run: str, as_json: bool, **how: Any) -> None:
    """Push a run's changes from this host, never by force. Running it again changes nothing."""
    from orchestrator.proposal import Request, deliver
    from orchestrator.records.runs import RunStore

    record, changes = load(RunStore(config.records), run, unverified=False)
    request = Request(**how)
    done = deliver(config, record, changes, request)
    if not request.include_held:
        list_held(changes, "Held, and not pushed")
    if as_json:
        facts = {"run_id": record.id, "remote": done.remote, "branch": request.branch}
        output.print_json(facts | {"commit": done.commit, "base": done.base, "url": done.url})
    else:
        output.result(one_line(done.url or done.commit))
