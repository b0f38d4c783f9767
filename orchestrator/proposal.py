"""Takes a run that has ended to its remote: the checks, the push, then the pull request.

All that can be refused without asking the forge is refused before anything leaves the host.
"""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.config import SandboxConfig
from orchestrator.errors import ConfigError, OrchestratorError, Status
from orchestrator.guard.remote import Remote
from orchestrator.policy.policy import redactor_for
from orchestrator.records.runs import RunRecord
from orchestrator.report import receipt
from orchestrator.store.saves import Save
from orchestrator.text import some
from orchestrator.workspace.changes import Changes, save_behind
from orchestrator.workspace.checkout import mirror
from orchestrator.workspace.checkout.git import Scratch
from orchestrator.workspace.checkout.network import Network
from orchestrator.workspace.delivery import commits, message
from orchestrator.workspace.delivery.push import (
    Destination,
    Push,
    prepared,
    remote_of,
    repository_of,
)
from orchestrator.workspace.delivery.secrets import secrets_in_changes

if TYPE_CHECKING:
    from orchestrator.forge import Forge, Proposal

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    branch: str
    pr: bool
    base: str | None
    remote: str | None
    message: str | None
    note: str | None
    allow_failed: bool
    include_held: bool


@dataclass(frozen=True)
class Delivered:
    remote: str
    commit: str
    base: str | None
    url: str | None
    """The pull request's."""


def deliver(config: SandboxConfig, run: RunRecord, changes: Changes, asked: Request) -> Delivered:
    commits.require_branch_name(asked.branch)
    if asked.note is not None and not asked.pr:
        raise ConfigError("--note is for a pull request. Add --pr.")
    verification = receipt.statement(run)["predicate"]["verification"]
    fault = _accepted(_fault(run, verification["state"]), asked)
    save, remote = save_behind(changes), _remote(run, changes, asked.remote)
    forge = _forge(remote, config) if asked.pr else None
    held = list(save.held) if asked.include_held else []
    chosen = {p: c for p, c in save.changes.items() if asked.include_held or p not in save.held}
    to = Destination(remote, asked.branch, asked.base, needs_base=asked.pr)
    origin = run.remote and (remote if remote.url == run.remote.url else run.remote)
    files = mirror.checked_out(origin, config.workspace, save.head) if origin else nullcontext()
    with files as at, prepared(save, chosen, at or save.folder, to, asked.message) as push:
        if not asked.include_held:
            _require_no_secret(push, save, config, forge)
        if push.altered and verification["state"] == "passed":
            why = f"git ignores or converts {some(push.altered)}, so the commit is not what passed"
            fault = fault or _accepted(why, asked)
        if push.send:
            push.send()
    said = "Pushed %s to %s at %s." if push.send else "%s is already on %s at %s."
    log.info(said, push.commit[:12], to.branch, remote.url)
    if exact := bool(origin and not held and not push.altered):
        commits.note(run.folder, push.commit, exact=True)

    doubts = {
        "Pushed although": fault,
        "Held files, pushed but not verified": some(held),
        "Files that the run had unlike the base": some(push.unlike),
    }
    protected = {path for check in verification["checks"] for path in check["protectedChanges"]}
    for label, value in {**doubts, "Protected, so pushed unverified": some(protected)}.items():
        if value:
            log.warning("%s: %s.", label, value)
    if not forge:
        return Delivered(remote.url, push.commit, push.base, None)
    if asked.note is not None:
        commits.note(run.folder, push.commit, note=asked.note)
    facts = doubts | ({} if exact else {"Written for commit": push.commit})
    opened = forge.propose(_proposal(run, save, to.branch, push, facts, draft=bool(fault)))
    log.info("%s the pull request.", "Opened" if opened.is_new else "Updated")
    return Delivered(remote.url, push.commit, push.base, opened.url)


def _fault(run: RunRecord, verification: str) -> str:
    if verification == "failed":
        return f"the patch of run {run.id} failed its verification"
    if verification == "stale":
        return f"the patch of run {run.id} changed after its verification"
    return "" if run.status is Status.DONE else f"run {run.id} ended as {run.status}"


def _accepted(fault: str, asked: Request) -> str:
    if fault and not asked.allow_failed:
        raise OrchestratorError(f"Nothing was pushed: {fault}. To push it, add --allow-failed.")
    return fault


def _require_no_secret(
    push: Push, save: Save, config: SandboxConfig, forge: "Forge | None"
) -> None:
    """The host may know more than when the run saved, and the remote less than the folder."""
    known = redactor_for(config.policy).including(forge.token if forge else "")
    if found := secrets_in_changes(push.published, save.content, known):
        raise OrchestratorError(
            f"Nothing was pushed: {some(found)}. Resume the run to have that taken out, or add "
            "--include-held."
        )


def _remote(run: RunRecord, changes: Changes, named: str | None) -> Remote:
    if own := run.remote:
        remote = own if named in (None, "origin") else remote_of(None, str(named))
        return Remote(remote.url, own.ref, remote.login)
    return remote_of(repository_of(save_behind(changes).folder), named or "origin")


def _forge(remote: Remote, config: SandboxConfig) -> "Forge":
    from orchestrator.forge import forge_of

    def git_password() -> str | None:
        with Scratch() as git:
            return Network(git.folder, remote).password()

    if remote.is_local:
        raise ConfigError("A repository on this machine has no pull requests. Leave out --pr.")
    return forge_of(remote.url, config, git_password)


def _proposal(
    run: RunRecord,
    save: Save,
    branch: str,
    push: Push,
    facts: dict[str, str],
    draft: bool,
) -> "Proposal":
    """It keeps the note of an earlier push, unless this one has its own."""
    from orchestrator.forge import Proposal

    runs, stated = save.lineage[::-1], receipt.statement(run)
    known = {commit: note for each in runs for commit, note in commits.notes_of(each).items()}
    notes = [known[each]["note"] for each in push.subjects if "note" in known.get(each, {})]
    assert push.base is not None
    return Proposal(
        branch=branch,
        base=push.base,
        title=next(iter(push.subjects.values())),
        note=notes[-1] if notes else "",
        summary=message.summary(runs),
        facts=[*((k, v) for k, v in facts.items() if v), *receipt.in_words(stated)],
        receipt=receipt.signed(stated),
        draft=draft,
    )
