"""`rebuild`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from orchestrator.cli import output
from orchestrator.cli.options import with_config
from orchestrator.errors import SandboxError
from orchestrator.text import one_line

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig


@click.command()
@click.option(
    "--accept-loss",
    is_flag=True,
    help="Go on without what cannot be recovered. Spend caps will not count it.",
)
@with_config
def rebuild(config: SandboxConfig, accept_loss: bool) -> None:
    """Recover a damaged run store and spend ledger from the audit trails."""
    from orchestrator.guard.model.caps import dollars
    from orchestrator.records.rebuild import Rebuild
    from orchestrator.records.witness import Witness
    from orchestrator.records.wording import count

    done = Rebuild(Witness(config.records), _conversations, accept_loss)
    done.run()
    output.result(f"Recovered {count(done.runs, 'run')} and {dollars(done.spent)} of spending.")
    if done.kept:
        output.result(f"The damaged files are in {done.kept}.")
    for note in done.notes:
        output.result(one_line(note))
    for loss in done.losses:
        output.result(f"{'Written off' if accept_loss else 'Not recovered'}: {one_line(loss)}")
    if done.losses and not accept_loss:
        raise SandboxError(
            "Not everything was recovered. Restore what is missing and rebuild again, or go on "
            "without it: orchestrator rebuild --accept-loss"
        )


def _conversations(run_folder: Path) -> list[str]:
    """A trail does not name them. Forks come first, so `resume` takes the run's own."""
    from orchestrator.agent.history import transcripts

    texts = {name: b"".join([*e.head, *e.tail]) for name, e in transcripts.ends(run_folder).items()}
    spoken = [name for name, text in texts.items() if b'"message": ' in text]
    return sorted(spoken, key=lambda name: b'"forkedFrom": ' not in texts[name])
