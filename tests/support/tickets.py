"""How tests use ticket_server.py."""

import json
import sys
from pathlib import Path

CLOSE = "mcp__tickets__close"
TOKEN = "made-up-5f1c9e77d0b24a68"
# Everything that a process inside can write to or inherit, without naming what is looked for.
FIND_TOKEN = (
    "(tar -cf - /tmp /home /workspace /dev/shm; cat /proc/*/environ /proc/*/cmdline) 2>/dev/null"
    f" | grep -ac '{TOKEN[:-1]}[{TOKEN[-1]}]'; true"
)


class Tickets:
    def __init__(self, folder, monkeypatch):
        monkeypatch.setenv("MY_TOKEN", TOKEN)
        self._calls, self.file = folder / "calls", folder / "servers.json"
        self._calls.touch()
        self.entry = {
            "command": sys.executable,
            "args": [str(Path(__file__).with_name("ticket_server.py"))],
            "env": {"TICKETS_TOKEN": "${MY_TOKEN}", "CALLS": str(self._calls)},
            "host": True,
        }
        self.file.write_text(json.dumps({"mcpServers": {"tickets": self.entry}}))

    @property
    def closed(self):
        """Those that were closed with the token."""
        return [line.removesuffix(f" {TOKEN}") for line in self._calls.read_text().splitlines()]
