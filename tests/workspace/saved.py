"""A run's saved changes, made with no guest, for tests of what becomes of them."""

import hashlib
import secrets
import threading

from orchestrator.config.paths import runs_folder
from orchestrator.guard.files.tree import EXECUTABLE, FILE, LINK, Entry, ancestors
from orchestrator.store.packs import Pack
from orchestrator.store.saves import Save, compare, packs_of
from orchestrator.workspace.changes import Changes
from orchestrator.workspace.delivery.held import held_back
from orchestrator.workspace.inbound.source import Source
from tests.workspace.trees import Link, Program, configured


def edited(folder, edits, run_folder=None):
    """As if a sandbox had been given this folder and made these edits, in the form of `write`."""
    threads = set(threading.enumerate())
    source = Source.scan(folder, configured())
    for flushing in set(threading.enumerate()) - threads:  # its calls are no steps of an apply
        flushing.join()
    run_folder, baseline = run_folder or runs_folder() / secrets.token_hex(8), source.baseline
    kept = {p: e for p, e in baseline.files.items() if edits.keys().isdisjoint([p, *ancestors(p)])}
    changes = compare(baseline.files, kept | _stored(edits, packs_of(run_folder)))
    inner = [folder for folder in baseline.scopes if folder]
    save = Save(run_folder, source.folder, source.name, baseline.head, inner, changes=changes)
    save.held.update(held_back(baseline, changes, save.content))
    save.write()
    return Changes(save)


def _stored(edits, folder):
    pack, places = Pack(), {}
    for path, value in edits.items():
        match value:
            case None:
                continue
            case Link(target):
                mode, data = LINK, target.encode()
            case Program(data):
                mode = EXECUTABLE
            case _:
                mode, data = FILE, value.encode() if isinstance(value, str) else value
        oid, offset = pack.add(b"blob", data)
        places[path] = (mode, oid.hex(), len(data), offset)
    data, index = pack.finish()
    name = hashlib.sha256(data).hexdigest()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.pack").write_bytes(data)
    (folder / f"{name}.idx").write_bytes(index)
    return {path: Entry(*place[:3], name, place[3]) for path, place in places.items()}
