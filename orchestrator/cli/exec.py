"""`exec`: one command in a sandbox, with no agent."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

from orchestrator.cli.devcontainer import with_devcontainer
from orchestrator.cli.options import (
    json_flag,
    with_principal,
    with_run_config,
    workspace_option,
)

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig
    from orchestrator.principal import Principal


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@workspace_option
@json_flag
@with_run_config
@with_devcontainer
@with_principal
def exec_(
    config: SandboxConfig,
    principal: Principal,
    workspace: str | None,
    command: tuple[str, ...],
    as_json: bool,
) -> None:
    """Run a command in a sandbox, with no agent, and exit with its code."""
    from orchestrator.cli import advice, output
    from orchestrator.cli.attend import Attendant
    from orchestrator.cli.loop import until_interrupted
    from orchestrator.run.plan import RunRequest, workspace_of
    from orchestrator.run.supervisor import open_run

    async def work() -> int:
        attendant = Attendant(config.limits.output, capture=as_json)
        asked = RunRequest(config, workspace_of(workspace), principal)
        async with await open_run(asked) as live:
            code = await live.command(command, attendant.attend)
            live.egress.note_output(attendant.stderr_tail.decode(errors="replace"))
        changed = live.saver.changes.files
        if workspace is None and not attendant.fed:  # a filter needs no files
            advice.no_workspace()
        if as_json:
            facts = {"run_id": live.record.id, "exit_code": code, "changed_files": changed}
            output.print_json(facts | attendant.captured())
        elif changed:
            advice.list_files("Changed in the sandbox", changed)
            advice.next_steps(live.record.id, live.plan)
        return code

    sys.exit(until_interrupted(work()))
