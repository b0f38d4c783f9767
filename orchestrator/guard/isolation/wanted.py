"""The isolation that one sandbox must have, in words that belong to no back end.

Some walls are the same for every sandbox, so no field can turn them off. It runs as `layout.UID`,
with no capability and no way to gain one, under a seccomp filter. Its root is read-only, and it
writes only to the folders named here. It has no network, no mount or variable of the host's, no
core dump and no log. A back end hands it over only once it has checked what was applied.
"""

from dataclasses import dataclass
from typing import Any

from orchestrator.config.base import MIB
from orchestrator.config.limits import Limits
from orchestrator.layout import HOME, WORKSPACE

Json = dict[str, Any]

SHARED_MEMORY = "/dev/shm"


@dataclass(frozen=True)
class Wanted:
    command: tuple[str, ...]
    """Its first process, whose stdin and stdout are the only way in or out."""
    lifetime: float
    """Seconds after which it is rubbish, whoever still uses it."""
    image: str | None
    runtime: str | None
    seccomp: str
    limits: Limits
    workspace_on_disk: bool

    @property
    def memory_folders(self) -> dict[str, int]:
        """The size of each folder in memory. Only a workspace on disk is writable besides."""
        workspace = {} if self.workspace_on_disk else {WORKSPACE: self.limits.disk}
        scratch = dict.fromkeys([HOME, "/tmp"], self.limits.scratch)
        # The usual 64 MiB of shared memory is too little for a browser or a database.
        return {**workspace, **scratch, SHARED_MEMORY: 256 * MIB}
