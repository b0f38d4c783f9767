"""Packs the commits that lead to HEAD: no other branch, stash, remote, hook or setting."""

import hashlib

from orchestrator.errors import ConfigError
from orchestrator.store.store import Shelf
from orchestrator.workspace.checkout.git import GitFailed, Scratch
from orchestrator.workspace.checkout.repository import Repository, peek
from orchestrator.workspace.inbound.selection import too_large


def pack_history(repository: Repository, head: str, shelf: Shelf, limit: int) -> tuple[str, str]:
    """The pack's name, and the commits at which a shallow clone is cut off."""
    shallow = peek(repository.common, "shallow", 2**20)
    draft = shelf.draft()
    try:
        with Scratch() as git, draft.open("w+b") as file:
            git.borrow(repository.objects("workspace.history"))
            (git.folder / "shallow").write_bytes(shallow)
            # With one thread the same history gives the same bytes, and so is stored once.
            command = ["pack-objects", "--revs", "--stdout", "--delta-base-offset", "--threads=1"]
            git.run(*command, stdin=f"{head}\n".encode(), stdout=file)
            if draft.stat().st_size > limit:
                raise too_large(f"{limit:,} bytes of history", "max_size")
            file.seek(0)
            git.run("index-pack", "--stdin", "history.pack", stdin=file)
            file.seek(0)
            name = hashlib.file_digest(file, "sha256").hexdigest()
            shelf.place(f"{name}.pack", draft)
            shelf.place(f"{name}.idx", (git.folder / "history.idx").read_bytes())
    except GitFailed as error:
        raise ConfigError(
            f"Cannot copy the git history: {error.reason}. A partial clone lacks some of it; "
            "make a full clone, or turn workspace.history off."
        ) from None
    finally:
        draft.unlink(missing_ok=True)
    return name, shallow.decode(errors="replace")
