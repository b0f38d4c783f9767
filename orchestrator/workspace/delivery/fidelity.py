"""Finds where a git tree is not the files that a sandbox had, so that no claim passes between them.

Line endings do not count, since git converts them in ordinary checkouts.
"""

from collections.abc import Mapping

from orchestrator.guard.files.tree import Entry, ancestors
from orchestrator.store.baseline import Baseline
from orchestrator.store.packs import object_id
from orchestrator.store.shelves import Content
from orchestrator.workspace.checkout.repository import Staged

_SUBMODULE = 0o160000
_LONGEST_TEXT = 2**24


def unlike(
    files: Mapping[str, Entry | None], tree: Mapping[str, Staged], content: Content
) -> list[str]:
    """The paths that the tree has otherwise. None stands for a file that is absent."""

    def is_same(file: Entry | None, stored: Staged | None) -> bool:
        if not (file and stored):
            return not (file or stored)
        if file.oid == stored.oid or file.size > _LONGEST_TEXT:
            return file.oid == stored.oid
        return object_id(b"blob", content.read(file).replace(b"\r\n", b"\n")).hex() == stored.oid

    return sorted(path for path, file in files.items() if not is_same(file, tree.get(path)))


def unlike_baseline(
    baseline: Baseline, way: str, tree: Mapping[str, Staged], content: Content
) -> list[str]:
    """`way` leads to the workspace. Submodules and withheld files are passed over."""
    passed_over = {path for path, stored in tree.items() if stored.mode == _SUBMODULE}
    passed_over.update(way + path for path in baseline.withheld)
    files: dict[str, Entry | None] = {path: None for path in tree if path.startswith(way)}
    files |= {way + path: entry for path, entry in baseline.files.items()}
    found = unlike(files, tree, content)
    return [path for path in found if passed_over.isdisjoint([path, *ancestors(path)])]
