"""Chooses what comes back when not all of it fits within the limits. No I/O.

Edits to files that went in come first. New files follow, those with the least company first, so
that a folder of generated files does not crowd out the one source file that matters.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from orchestrator.config.workspace import WorkspaceSettings
from orchestrator.guard.files.tree import ancestors, parent


def refused(
    sizes: Mapping[str, int], taken: Collection[int], settings: WorkspaceSettings
) -> dict[str, str]:
    """The files that do not fit beside those of the sizes `taken`, each with the limit passed."""
    found, files, size = {}, settings.max_files - len(taken), settings.max_size - sum(taken)
    if len(sizes) <= files and sum(sizes.values()) <= size:
        return {}
    for path in _loneliest_first(sizes):
        if files <= 0 or sizes[path] > max(size, 0):
            found[path] = "max_files" if files <= 0 else "max_size"
        else:
            files, size = files - 1, size - sizes[path]
    return found


def in_brief(refused: Mapping[str, str], old_folders: Collection[str]) -> dict[str, str]:
    """One entry for each new folder, in place of one for each of its files."""
    groups = defaultdict(list)
    for path in refused:
        new = [folder for folder in ancestors(path) if folder not in old_folders]
        groups[new[-1] if new else parent(path)].append(path)
    brief = {}
    for folder, paths in groups.items():
        limit = f"past workspace.{refused[paths[0]]}"
        if len(paths) > 3:
            brief[f"{folder or '.'}/"] = f"{len(paths):,} files {limit}"
        else:
            brief |= dict.fromkeys(paths, limit)
    return brief


def _loneliest_first(sizes: Mapping[str, int]) -> list[str]:
    beside = Counter(map(parent, sizes))
    below: Counter[str] = Counter()
    for folder, count in beside.items():
        for above in ancestors(f"{folder}/"):
            below[above] += count
    company = {
        folder: [*(below[above] for above in reversed([*ancestors(f"{folder}/")])), count]
        for folder, count in beside.items()
    }
    return sorted(sizes, key=lambda path: (company[parent(path)], sizes[path], path))
