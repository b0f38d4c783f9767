"""Sends stored files into the sandbox, and the repository that goes with them."""

import os

from orchestrator.guard.files.tree import Tree, ancestors, folders_above
from orchestrator.store.baseline import Baseline, by_pack
from orchestrator.store.store import Content
from orchestrator.workspace.conversation import Dialogue

SIGNATURE = 24
"""The length of the guest's token for "this file as it is now". It means nothing to the host."""

_CHUNK = 2**20
_GIT_FOLDERS = [".git/objects/pack", ".git/refs/heads", ".git/info", ".git/hooks"]
_GIT_FILES = {
    "HEAD": "ref: refs/heads/main\n",
    # Repacking would take memory and save none that matters.
    "config": (
        "[core]\n\trepositoryformatversion = 0\n\tfilemode = true\n\tbare = false\n"
        "[gc]\n\tauto = 0\n[maintenance]\n\tauto = false\n"
    ),
    # The baseline holds the files' exact bytes, so git must not convert them either.
    "info/attributes": "* -text -eol -filter -ident -working-tree-encoding\n",
}


def send(talk: Dialogue, content: Content, baseline: Baseline, files: Tree) -> dict[str, bytes]:
    """Put `files` in place, over the baseline's commit if it has one. Returns their signatures."""
    repository = baseline.commit is not None
    empty = [  # unless a resumed run has put a file in their place
        folder
        for folder in baseline.folders
        if folder not in baseline.parents and files.keys().isdisjoint([folder, *ancestors(folder)])
    ]
    folders = folders_above([*files, *(f"{each}/" for each in empty + _GIT_FOLDERS * repository)])
    talk.say(("folders", sorted(map(os.fsencode, folders))))

    rows = baseline.rows if files is baseline.files else by_pack(files)
    kept = set(baseline.packs) if repository else set()
    for name in sorted(kept | rows.keys()):
        pack, inside = content.locate(name), f".git/objects/pack/pack-{name}".encode()
        places = [(os.fsencode(row[0]), row[1], row[4]) for row in rows.get(name, [])]
        talk.say(("pack", pack.stat().st_size, inside + b".pack" if name in kept else None, places))
        with pack.open("rb") as file:
            while chunk := file.read(_CHUNK):
                talk.send(chunk)
        if name in kept:
            talk.say(("file", inside + b".idx", pack.with_suffix(".idx").read_bytes()))

    if not repository:
        talk.say(("end",))
        talk.take(1)
        return {}
    for name, text in _git_files(baseline).items():
        talk.say(("file", f".git/{name}".encode(), os.fsencode(text)))
    tracked = sorted(
        (os.fsencode(path), entry.mode, bytes.fromhex(entry.oid), files.get(path) is entry)
        for path, entry in baseline.files.items()
    )
    talk.say(("index", tracked))
    signatures = {os.fsdecode(row[0]): talk.take(SIGNATURE) for row in tracked}
    talk.take(1)
    return signatures


def _git_files(baseline: Baseline) -> dict[str, str]:
    # Patterns from above a subfolder are left out where they name a path, which would be wrong.
    excludes = [
        line
        for outer in baseline.scopes[""]
        for line in outer.text.split("\n")
        if line and not (outer.prefix and "/" in line.rstrip("/").removeprefix("**/"))
    ]
    return {
        **_GIT_FILES,
        "refs/heads/main": f"{baseline.commit}\n",
        "info/exclude": "".join(f"{line}\n" for line in excludes),
        **({"shallow": baseline.shallow} if baseline.shallow else {}),
    }
