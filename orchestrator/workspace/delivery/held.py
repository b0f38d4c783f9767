"""Gives the screening guard its facts, and keeps back every change that it asks about."""

from orchestrator.guard.files import links, screening
from orchestrator.guard.files.tree import LINK, Change
from orchestrator.store.baseline import Baseline
from orchestrator.store.shelves import Content


def held_back(
    baseline: Baseline,
    changes: dict[str, Change],
    content: Content,
    secrets: dict[str, str] | None = None,
) -> dict[str, str]:
    """Each path with the reason, as a save records them. `secrets` are the files that gain one."""
    if not changes:
        return {}

    went_in = screening.WentIn(
        spellings=baseline.spellings,
        parents=baseline.parents,
        folders=baseline.folders,
        unseen=[*baseline.withheld, *baseline.ignored],
        links=content.targets(baseline.links),
        pointers=baseline.pointers,
    )
    made = {path: new for path, (_, new) in changes.items() if new and new.mode == LINK}
    new_links = content.targets(made) if len(made) <= links.MAX_LINKS else {}
    held = screening.screen(went_in, changes, new_links, secrets)
    return {path: verdict.reason for path, verdict in held.items()}
