"""The `orchestrator` command.

Command modules import only click at the top and the rest where it is used, so `--help` is quick.
"""

import importlib
import os
import sys
from contextlib import suppress
from typing import Any

import click

from orchestrator.cli import stdio
from orchestrator.errors import OrchestratorError, Status
from orchestrator.text import one_line

# Each name is a module of this package and the command object in it, in the order of `--help`.
_COMMANDS = {
    "claude": "interactive:claude",
    "shell": "interactive:shell",
    "run": "run:run",
    "exec": "exec:exec_",
    "resume": "run:resume",
    "batch": "batch:batch",
    "spawn": "spawn:spawn",
    "runs": "runs:runs",
    "show": "runs:show",
    "logs": "logs:logs",
    "diff": "changes:diff",
    "apply": "changes:apply",
    "push": "push:push",
    "receipt": "receipt:receipt",
    "report": "report:report",
    "rm": "changes:rm",
    "audit": "audit:audit",
    "policy": "policy:policy",
    "spend": "spend:spend",
    "init": "init:init",
    "doctor": "doctor:doctor",
    "gc": "gc:gc",
    "rebuild": "rebuild:rebuild",
    "image": "image:image",
    "engine": "engine:engine",
    "index-credential": "index_credential:index_credential",
}


class _Commands(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        stdio.take_over()
        return super().main(*arguments, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, name = _COMMANDS[cmd_name].split(":")
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        return command

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except OrchestratorError as error:
            click.echo(f"error: {one_line(str(error))}", err=True)
            sys.exit(error.status.exit_code)
        except BrokenPipeError:
            sys.exit(stdio.READER_GONE)
        except KeyboardInterrupt:
            sys.exit(Status.INTERRUPTED.exit_code)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sandbox-orchestrator")
def main() -> None:
    """Run Claude Code in a hardened container. Hooks, tools and keys stay on the host."""
    from orchestrator.cli.output import show_log
    from orchestrator.state_folder import state_folder

    show_log()
    journals = []
    with suppress(OSError):  # `recover` is slow to import, and seldom has work
        journals = os.listdir(state_folder() / "applying")
    if any(not name.endswith(".lost") for name in journals):
        from orchestrator.workspace.delivery.recovery import recover

        recover()
