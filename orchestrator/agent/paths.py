"""Where the host's paths are inside the container, and which must be copied there."""

import hashlib
import os
import re
from pathlib import Path

from orchestrator.errors import ConfigError
from orchestrator.layout import HOME, WORKSPACE

_MAX_FILE_BYTES = 2**23  # a prompt or settings file; more than a context window holds


class Paths:
    def __init__(self, workspace: Path | None) -> None:
        self.copies: dict[Path, str] = {}
        """Host paths to copy in, and where."""
        self.too_late_to_copy = False
        """True for the options that arrive once the agent is running."""
        self._workspace = workspace.absolute() if workspace else None

    def bring(self, text: str, option: str) -> str:
        """The place inside of a file or folder that an option names."""
        path = self.find(text, option)
        if not self.has(path):
            if self.too_late_to_copy:
                raise ConfigError(
                    f"{option}: {path} cannot be copied in once the agent has started. Name it "
                    "in the options at the start, and leave their delivery as 'argv'."
                )
            tag = hashlib.sha256(bytes(path)).hexdigest()[:8]  # two folders may share a name
            self.copies[path] = f"{HOME}/inputs/{tag}/{path.name}"
        return self.inside(str(path))

    def has(self, path: Path) -> bool:
        """Whether a path that `find` gave goes inside already."""
        return self.in_workspace(path) or any(map(path.is_relative_to, self.copies))

    def in_workspace(self, path: Path) -> bool:
        return self._workspace is not None and path.is_relative_to(self._workspace.resolve())

    def read(self, text: str, option: str) -> str:
        path = self.find(text, option)
        try:
            if not path.is_file() or path.stat().st_size > _MAX_FILE_BYTES:
                raise ConfigError(f"{option}: {path} is not a file of at most 8 MiB.")
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise ConfigError(f"{option}: cannot read {path} as UTF-8 text: {error}.") from None

    def find(self, text: str, option: str) -> Path:
        """A relative path starts at the workspace, as it does for the binary."""
        path = (self._workspace or Path.cwd()) / Path(text).expanduser()
        if not path.exists():
            raise ConfigError(f"{option}: {path} does not exist on the host.")
        # The workspace is untrusted, and a link there must not choose what the host reads.
        if self._workspace:
            roots = (self._workspace, self._workspace.resolve())
            named_inside = any(Path(os.path.normpath(path)).is_relative_to(root) for root in roots)
            if named_inside and not path.resolve().is_relative_to(roots[1]):
                raise ConfigError(f"{option}: {path} is a link that leaves the workspace.")
        return path.resolve()

    def inside(self, text: str) -> str:
        """`text`, with a host path at its start replaced if that path exists inside."""
        places = {**self.copies}
        if self._workspace:
            places |= {self._workspace: WORKSPACE, self._workspace.resolve(): WORKSPACE}
        for host, inside in places.items():
            if text == str(host) or text.startswith(f"{host}/"):
                return inside + text.removeprefix(str(host))
        return text

    def in_rules(self, rules: str) -> str:
        """Permission rules spell an absolute path `Tool(//path)`."""
        return re.sub(r"(?<=\(/)/[^)]*", lambda found: self.inside(found[0]), rules)
