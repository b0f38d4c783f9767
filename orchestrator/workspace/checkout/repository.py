"""Reads what we need from a git checkout, as plain data: what it tracks, ignores and points to.

Git is shown only copies of the index, and links to objects and refs. HEAD and the few settings that
name files are read here, because git and dulwich would follow the checkout's links and includes,
and wait on its FIFOs.
"""

import functools
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from orchestrator.errors import ConfigError
from orchestrator.guard.files.tree import join
from orchestrator.store import disk
from orchestrator.text import one_line
from orchestrator.workspace.checkout.git import GitFailed, Scratch
from orchestrator.workspace.nofollow import Root

if TYPE_CHECKING:  # the rules are slow to import, and `diff` needs none
    from orchestrator.guard.files.rules import Outer

_MAX_FILE = 2**27  # an index or packed-refs of about a million entries
_SMALL_INDEX = 2**20
_COMMIT = re.compile(rb"[0-9a-f]{40}")
_SHA256 = re.compile(rb"objectformat *= *sha256", re.IGNORECASE)
_HOOKS_PATH, _INCLUDE_PATH, _ATTRIBUTES_FILE = (
    re.compile(rf'^[ \t]*{key} *= *"?([^"\n#;\0]+)', re.IGNORECASE | re.MULTILINE)
    for key in ("hookspath", "path", "attributesfile")
)
# Lets git list a sparse index as it is, without the objects to fill it in.
_INDEX_CONFIG = (
    "sparseCheckout = true\nsparseCheckoutCone = true\n"
    "[sparse]\nexpectFilesOutsideOfPatterns = true\n"
)
_SHA256_CONFIG = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n"


def peek(folder: Path, path: str, limit: int = 4096) -> bytes:
    with suppress(OSError), Root(folder) as root:
        return root.peek(path, limit)
    return b""


def pointer(name: str, link: Path) -> dict[str, Path]:
    """Under `name`, the absolute path that a link spells. Empty if it is no link."""
    try:
        return {name: Path(os.path.normpath(link.parent / os.readlink(link)))}
    except OSError:
        return {}


class Staged(NamedTuple):
    """An entry of the index."""

    mode: int
    oid: str
    hidden: bool
    """Git is told not to look at the file: by skip-worktree, assume-unchanged or sparseness."""


@dataclass(frozen=True)
class Repository:
    top: Path
    """The top of its working tree."""
    own: Path
    """Where this working tree's HEAD and index are."""
    common: Path
    """Where objects and refs are. It differs from `own` in a linked worktree."""

    @classmethod
    def at(cls, top: Path) -> Self | None:
        """The repository whose working tree starts at `top`.

        A .git file could point at any repository on the host. It is believed only if that
        repository points back, as it does at its worktrees and submodules.
        """
        own = top / ".git"
        try:
            if stat.S_ISDIR(own.lstat().st_mode):
                return cls(top, own, own) if peek(own, "HEAD") else None
        except OSError:
            return None
        own = _follow(top, peek(top, ".git").removeprefix(b"gitdir: "))
        if own.parent.name == "worktrees" and _follow(own, peek(own, "gitdir")) == top / ".git":
            return cls(top, own, own.parent.parent)
        back = re.search(rb'worktree = "?([^"\n]+)', peek(own, "config", 2**16))
        return cls(top, own, own) if back and _follow(own, back[1]) == top else None

    @classmethod
    def around(cls, folder: Path) -> Self | None:
        return next(filter(None, map(cls.at, [folder, *folder.parents])), None)

    def way_to(self, folder: Path) -> str:
        """Like "src/app/", or empty for the top."""
        return "".join(f"{name}/" for name in folder.relative_to(self.top).parts)

    def excludes(self) -> bytes:
        from orchestrator.guard.files.rules import MAX_IGNORE_FILE

        return peek(self.common, "info/exclude", MAX_IGNORE_FILE)

    def ignores_above(self, folder: Path) -> "list[Outer]":
        """The patterns that reach `folder` from higher up, weakest first."""
        from orchestrator.guard.files.rules import MAX_IGNORE_FILE, Outer

        way = self.way_to(folder)
        found = [Outer(way, users_ignores()), Outer(way, os.fsdecode(self.excludes()))]
        for start in [0, *(slash.end() for slash in re.finditer("/", way))][:-1]:
            text = peek(self.top, f"{way[:start]}.gitignore", MAX_IGNORE_FILE)
            found.append(Outer(way[start:], os.fsdecode(text)))
        return found

    def hooks(self, folder: str) -> dict[str, Path]:
        """Where its hooks, settings and attributes really are, named as if it were at `folder`."""
        name, hooks = join(folder, ".git/hooks"), self.common / "hooks"
        config = os.fsdecode(peek(self.common, "config", 2**20))
        if setting := [_users_setting("core.hooksPath"), *_HOOKS_PATH.findall(config)][-1]:
            hooks = _spelt(self.top, setting)
        found = {name: hooks} if setting else pointer(name, hooks)
        hooks = Path(os.path.realpath(hooks))
        with suppress(OSError):
            for hook in os.listdir(hooks):
                found |= pointer(join(name, hook), hooks / hook)
        for path in _INCLUDE_PATH.findall(config):
            found[join(folder, f".git/config's include of {path}")] = _spelt(self.common, path)
        attributes = [_users_setting("core.attributesFile"), *_ATTRIBUTES_FILE.findall(config)]
        if setting := attributes[-1]:
            found[join(folder, ".git/config's attributesFile")] = _spelt(self.top, setting)
        name = join(folder, ".git/info/attributes")
        return found | pointer(name, self.common / "info/attributes")

    def index(self) -> dict[str, Staged]:
        """A folder that a sparse index leaves out is one entry."""
        found = {}
        for row in self.tracked("--stage", "-v"):
            facts, _, path = row.partition("\t")
            tag, mode, oid, stage = facts.split()
            if stage in ("0", "2"):  # in a conflict, git goes by our side
                found[path.rstrip("/")] = Staged(int(mode, 8), oid, tag == "S" or tag.islower())
        return found

    def tracked(self, *options: str) -> tuple[str, ...]:
        """The paths in the index, or what these options of `ls-files` make of them."""
        if not (index := peek(self.own, "index", _MAX_FILE)):
            return ()
        names = [name for name in os.listdir(self.own) if name.startswith("sharedindex.")]
        shared = [name for name in names if bytes.fromhex(_hex(name)) in index][:1]
        files = (("index", index), *((name, peek(self.own, name, _MAX_FILE)) for name in shared))
        config = _INDEX_CONFIG + (_SHA256_CONFIG if self._uses_sha256() else "")
        # Every sparse index has this mark. Git would convert any other, and write all its trees.
        if b"sdir" in index:
            config += "[index]\nsparse = true\n"
        try:
            small = sum(len(data) for _, data in files) < _SMALL_INDEX
            return (_list_index if small else _list_index.__wrapped__)(files, config, *options)
        except GitFailed as error:
            raise ConfigError(
                f"Cannot read the git index of {one_line(str(self.top))}: {error.reason}. "
                "`git status` there may say more."
            ) from None

    def head(self) -> str | None:
        """The commit that is checked out; None if there is none yet."""
        value = peek(self.own, "HEAD").strip()
        if value.startswith(b"ref: refs/") and b"\0" not in value:
            ref = value.removeprefix(b"ref: ")
            value = peek(self.common, os.fsdecode(ref)).strip()
            if not value:
                packed = peek(self.common, "packed-refs", _MAX_FILE)
                value = packed.partition(b" %s\n" % ref)[0][-41:].strip() if ref in packed else b""
        return value.decode() if _COMMIT.fullmatch(value) else None

    def branch(self) -> str | None:
        """The branch that is checked out here."""
        return _branch_of(self.own)

    def branches_in_use(self) -> set[str | None]:
        """Those that any of its working trees has checked out."""
        return set(map(_branch_of, [self.common, *self.common.glob("worktrees/*")]))

    def objects(self, purpose: str) -> Path:
        """The object folder, once it is clear that git will find only this repository there."""
        with Root(self.common) as root:
            if root.stat("reftable") or self._uses_sha256():
                problem = "uses reftable or SHA-256"
            elif root.stat("objects/info/alternates"):
                problem = "borrows objects from another (`git repack -a -d` copies them in)"
            elif any(has_link(self.common / name) for name in ("objects", "refs")):
                problem = "has links in .git/objects or .git/refs"
            else:
                return self.common / "objects"
        raise ConfigError(f"{purpose} cannot be used with a repository that {problem}.")

    @contextmanager
    def lent(self) -> Iterator[Scratch]:
        """A scratch repository with its branches and objects, and none of its settings or hooks."""
        objects = self.objects("--branch")
        with disk.storing():
            shared = (self.common / name for name in ("refs", "packed-refs", "shallow"))
            with Scratch(files={path.name: path for path in shared if path.exists()}) as git:
                git.borrow(objects)
                yield git

    def has_on_branch(self, commit: str, branch: str) -> bool:
        with suppress(GitFailed), self.lent() as git:  # it fails if there is no such commit
            return bool(git.run("for-each-ref", "--contains", commit, f"refs/heads/{branch}"))
        return False

    def _uses_sha256(self) -> bool:
        return bool(_SHA256.search(peek(self.common, "config", 2**16)))


def users_file(name: str) -> Path:
    """Where git looks for the user's "ignore" or "attributes" unless a setting says otherwise."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git", name)


def users_ignores() -> str:
    """The user's global ignore file."""
    file = Path(_users_setting("core.excludesFile") or users_file("ignore")).expanduser()
    return os.fsdecode(file.read_bytes()) if os.access(file, os.R_OK) and file.is_file() else ""


def _users_setting(key: str) -> str | None:
    """A value from the user's own, global git configuration."""
    names = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL")
    return _setting(key, **{name: os.environ[name] for name in names if name in os.environ})


@functools.lru_cache(maxsize=16)
def _setting(key: str, **variables: str) -> str | None:
    with suppress(GitFailed, ConfigError), Scratch() as git:
        return git.using(**variables).line("config", "--get", key)
    return None


@functools.lru_cache(maxsize=8)
def _list_index(files: tuple[tuple[str, bytes], ...], config: str, *more: str) -> tuple[str, ...]:
    # Without patterns, git drops the folders that a sparse index leaves out.
    with Scratch(config, {**dict(files), "info/sparse-checkout": b"/*\n"}, seconds=30) as git:
        return tuple(git.rows("ls-files", "-z", "--sparse", *more))


def _branch_of(git_folder: Path) -> str | None:
    return os.fsdecode(peek(git_folder, "HEAD").strip().partition(b"ref: refs/heads/")[2]) or None


def _hex(name: str) -> str:
    return "".join(re.findall("[0-9a-f]{2}", name.removeprefix("sharedindex.")))


def _spelt(start: Path, setting: str) -> Path:
    return Path(os.path.normpath(start / os.path.expanduser(setting.strip())))


def _follow(start: Path, pointer: bytes) -> Path:
    return Path(os.path.realpath(start / os.fsdecode(pointer.partition(b"\0")[0].rstrip(b"\r\n"))))


def has_link(folder: Path) -> bool:
    return folder.is_symlink() or any(
        os.path.islink(os.path.join(above, name))
        for above, folders, files in os.walk(folder)
        for name in folders + files
    )
