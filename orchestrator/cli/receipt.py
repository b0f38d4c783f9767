"""`receipt` and `receipt verify`."""

from __future__ import annotations

from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from orchestrator.cli import output
from orchestrator.cli.options import json_flag, run_argument, with_config
from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.text import one_line

if TYPE_CHECKING:
    from io import BufferedReader

    from orchestrator.config import SandboxConfig

_MAX_BYTES = 2**24


class _ShowsUnlessTold(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        told = ctx.resilient_parsing or (args and args[0] in (*self.commands, "-h", "--help"))
        return super().parse_args(ctx, args if told else ["show", *args])


@click.group(cls=_ShowsUnlessTold, subcommand_metavar="[RUN] | verify FILE")
def receipt() -> None:
    """Print a run's signed receipt, or check one."""


@receipt.command(hidden=True)
@run_argument
@with_config
def show(config: SandboxConfig, run: str) -> None:
    """Print a run's receipt: an in-toto statement in a DSSE envelope."""
    from orchestrator.records.runs import RunStore
    from orchestrator.report.receipt import signed, statement

    output.result(signed(statement(RunStore(config.records).find(run))))


@receipt.command()
@click.argument("file", type=click.File("rb"))
@click.option(
    "--key",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="What `audit key` prints on the host that signed it. Default: this host's.",
)
@click.option("--patch", type=click.File("rb"), metavar="FILE", help="It must be of this patch.")
@click.option("--commit", metavar="ID", help="It must be of this commit, which `push` made.")
@click.option("--require-pass", is_flag=True, help="Its verification must have passed.")
@click.option(
    "--allow-protected",
    is_flag=True,
    help="With --require-pass, accept changes to protected paths, which were not verified.",
)
@json_flag
def verify(
    file: IO[bytes],
    key: Path | None,
    patch: BufferedReader | None,
    commit: str | None,
    require_pass: bool,
    allow_protected: bool,
    as_json: bool,
) -> None:
    """Check a receipt, offline, and print what it says. Exits with 1 if it does not hold."""
    import codecs
    import hashlib

    from orchestrator.records import keys
    from orchestrator.report.receipt import digests, in_words, opened

    if len(data := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
        raise ConfigError("The file is over 16 MiB, so it is no receipt. Check its name.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ConfigError("The receipt was saved as UTF-16. Save it as UTF-8.")
    trusted = [keys.read_public_key(key)] if key else keys.known_keys()
    stated = opened(data.removeprefix(codecs.BOM_UTF8), trusted)
    patch_hash = patch and hashlib.file_digest(patch, "sha256").hexdigest()
    for what, given, kind in [("patch", patch_hash, "sha256"), ("commit", commit, "gitCommit")]:
        if given is not None and given not in (named := digests(stated, kind)):
            raise OrchestratorError(
                f"The receipt is genuine, but not of this {what}: it names "
                f"{', '.join(named) or 'none'}, and this is {given}."
            )
    if as_json:
        output.print_json(stated)
    else:
        output.result("The receipt is genuine" + (", and is of this patch." if patch else "."))
        for label, value in in_words(stated):
            output.result(f"{label}: {one_line(value)}")
    if require_pass:
        _require_pass(stated["predicate"]["verification"], allow_protected)


def _require_pass(verification: dict[str, Any], allow_protected: bool) -> None:
    if verification["state"] != "passed":
        raise OrchestratorError("The receipt is genuine, but its patch has passed no verification.")
    if not allow_protected and any(each["protectedChangeCount"] for each in verification["checks"]):
        raise OrchestratorError(
            "The receipt is genuine, but its patch changes protected paths, and passed without "
            "those changes. Read them, and add --allow-protected."
        )
