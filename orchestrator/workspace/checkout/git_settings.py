"""The settings that the user's own git goes by in a checkout, and which of them the user wrote.

Git itself reads them, so includes, conditions and worktrees count as they do there. The two
commands that are pointed at the checkout, `config --list` and `var`, only print.
"""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from orchestrator.errors import ConfigError
from orchestrator.text import one_line
from orchestrator.workspace.checkout.git import Git, GitFailed
from orchestrator.workspace.checkout.repository import Repository, users_file

log = logging.getLogger(__name__)

_USERS_SCOPES = ("system", "global", "command")
# Git's other variables say which repository to work on, as they do inside a hook.
_ANOTHER_REPOSITORY = re.compile(r"GIT_(?!CONFIG_|AUTHOR_|COMMITTER_|ATTR_|LFS_|SSH|SSL_)")
# All that `git add` goes by, besides filters, attributes and ignore files. None names a program.
_STORAGE = ("autocrlf", "eol", "safecrlf", "checkroundtripencoding", "filemode", "symlinks")
_NOBODY = {"user.name": "Sandbox", "user.email": "sandbox@example.invalid"}


@dataclass(frozen=True)
class GitSettings:
    repository: Repository
    values: dict[str, str]
    """What is in force."""
    users: dict[str, str]
    """What would be, without anything that comes from the repository's folder."""

    @classmethod
    def of(cls, repository: Repository) -> Self:
        try:
            rows = _in(repository).rows("config", "-lz", "--show-scope", "--show-origin")
        except GitFailed as error:
            raise ConfigError(
                f"Cannot read the git settings of {one_line(str(repository.top))}: {error.reason}. "
                "`git config --list` there may say more."
            ) from None
        values, users = {}, {}
        for scope, origin, setting in zip(rows[::3], rows[1::3], rows[2::3], strict=True):
            key, has_value, value = setting.partition("\n")
            values[key] = value if has_value else "true"
            # A global file can be a link into the checkout, or include a file from it.
            file = os.path.realpath(repository.top / origin.removeprefix("file:"))
            inside = origin.startswith("file:") and Path(file).is_relative_to(repository.top)
            if scope in _USERS_SCOPES and not inside:
                users[key] = values[key]
        return cls(repository, values, users)

    def is_on(self, key: str, default: str = "false") -> bool:
        return self.values.get(key, default).lower() not in ("", "false", "no", "off", "0")

    def storage(self) -> dict[str, str]:
        """The settings that make a scratch repository store files as this one does."""
        keys = [f"core.{name}" for name in (*_STORAGE, "ignorecase")]
        found = {key: self.values[key] for key in keys if key in self.values}
        for key, name in [("core.attributesfile", "attributes"), ("core.excludesfile", "ignore")]:
            file = self.repository.top / os.path.expanduser(self.values.get(key, users_file(name)))
            found[key] = str(file) if os.path.isfile(file) else ""  # git would read a device too
        return found

    def person(self, role: str, when: str) -> dict[str, str]:
        """As variables, the "AUTHOR" or "COMMITTER" of a commit made there, and the time."""
        date, question = f"GIT_{role}_DATE", ("var", f"GIT_{role}_IDENT")
        git = _in(self.repository).using(**{date: os.environ.get(date) or when})
        try:
            answer = git.line(*question)
        except GitFailed:
            if role == "AUTHOR":
                log.warning("Git does not know who you are. Set user.name and user.email.")
            known = [f"{key}={self.values.get(key) or value}" for key, value in _NOBODY.items()]
            answer = git.line("-c", known[0], "-c", known[1], *question)
        name, email, time = re.split(" <|> ", answer)  # git keeps < and > out of all three
        parts = {"NAME": name, "EMAIL": email, "DATE": f"@{time}"}
        return {f"GIT_{role}_{part}": value for part, value in parts.items()}


def users_variables() -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if not _ANOTHER_REPOSITORY.match(key)}


def _in(repository: Repository) -> Git:
    # An empty entry in the loader's search path stands for the current folder.
    variables = {k: v for k, v in users_variables().items() if not k.startswith(("LD_", "DYLD_"))}
    return Git(repository.top, variables | {"GIT_DIR": ".git"}, seconds=30)
