"""`report`: a run, or a batch, as one HTML page."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from orchestrator.cli import output
from orchestrator.cli.options import run_argument, with_config
from orchestrator.errors import ConfigError

if TYPE_CHECKING:
    from orchestrator.config import SandboxConfig


@click.command()
@run_argument
@click.option(
    "--output",
    "-o",
    "file",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Where to write it; - for stdout. Default: in the run's folder, or by the results file.",
)
@with_config
def report(config: SandboxConfig, run: str, file: Path | None) -> None:
    """Write a page that shows what the agent did, and print its path.

    RUN is an id, a unique prefix, `last`, or the results file of a batch.
    """
    if "." in run or "/" in run:
        from orchestrator.report.batch import batch_report

        _write(batch_report(Path(run)), file, Path(f"{run.removesuffix('.jsonl')}.html"))
    else:
        from orchestrator.records.runs import RunStore
        from orchestrator.report.attempts import compared
        from orchestrator.report.run import receipt_of, run_report
        from orchestrator.workspace.changes import changes_of

        record = (store := RunStore(config.records)).find(run)
        _write(run_report(record, compared(record, store)), file, record.folder / "report.html")
        changes_of(record)  # the page shows any damage, and these make it an error too
        receipt_of(record)


def _write(page: str, chosen: Path | None, usual: Path) -> None:
    if chosen == Path("-"):
        click.echo(page.encode())
        return
    file = chosen or usual
    if not (chosen or os.access(usual.parent, os.W_OK, effective_ids=True)):
        file = Path(tempfile.mkdtemp(prefix="orchestrator-report-"), usual.name)
    try:
        file.write_bytes(page.encode())
    except OSError as error:
        raise ConfigError(f"Cannot write {file}: {error.strerror}. Choose with --output.") from None
    output.result(str(file))
