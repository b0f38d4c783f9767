"""Ways to damage a file, and the real commands run in this process, where they start at once."""

import json
import re
from datetime import UTC, datetime
from typing import NamedTuple

from click.testing import CliRunner

from orchestrator.cli import main
from orchestrator.records import database

HARM = {
    "emptied": lambda file: file.write_bytes(b""),
    "halved": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "deleted": lambda file: file.unlink(),
}
MEND = re.compile(r"Restore |Delete it|Set your own edits aside|orchestrator (rebuild|rm)")


class Answer(NamedTuple):
    code: int
    out: str
    error: str = ""

    @property
    def says_what_to_do(self):
        return self.code != 0 and bool(MEND.search(self.error))


def command(*arguments):
    done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, color=True)
    errors = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
    assert len(errors) <= 1
    return Answer(done.exit_code, done.stdout, "".join(errors))


def spent():
    """By scope, for this month and for groups."""
    answer = command("spend", "--json", "--groups", "--month", f"{datetime.now(UTC):%Y-%m}")
    assert answer.code == 0, answer
    return {row["scope"]: row["spent_usd"] for row in json.loads(answer.out)}


def close_databases():
    """As if the process had ended."""
    database.close_databases(keep=0)
