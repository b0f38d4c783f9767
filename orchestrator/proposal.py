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
from orchestrator.workspace.delivery.push import Destination, Pushed, push, remote_of, repository_of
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
    pushed: Pushed
    url: str | None
    """The pull request's."""


def deliver(config: SandboxConfig, run: RunRecord, changes: Changes, asked: Request) -> Delivered:
    commits.require_branch_name(asked.branch)
    if asked.note is not None and not asked.pr:
        raise ConfigError("--note is for a pull request. Add --pr.")
    if (fault := _fault(run)) and not asked.allow_failed:
        raise OrchestratorError(f"Nothing was pushed: {fault}. To push it, add --allow-failed.")
    save, remote = save_behind(changes), _remote(run, changes, asked.remote)
    forge = _forge(remote, config) if asked.pr else None
    chosen = {p: c for p, c in save.changes.items() if asked.include_held or p not in save.held}
    if not asked.include_held:  # the host may know more now than when the run saved
        known = redactor_for(config.policy).including(forge.token if forge else "")
        if found := secrets_in_changes(chosen, save.content, known):
            raise OrchestratorError(
                f"Nothing was pushed: {some(found)}. Resume the run to have that taken out, or "
                "add --include-held."
            )
    to = Destination(remote, asked.branch, asked.base, needs_base=asked.pr)
    origin = run.remote and (remote if remote.url == run.remote.url else run.remote)
    with (
        mirror.checked_out(origin, config.workspace, save.head) if origin else nullcontext()
    ) as checkout:
        pushed = push(save, chosen, checkout or save.folder, to, asked.message)
    said = "Pushed %s to %s at %s." if pushed.is_new else "%s is already on %s at %s."
    log.info(said, pushed.commit[:12], to.branch, remote.url)
    as_screened = len(chosen) == len(save.changes) - len(save.held)
    if origin and as_screened and pushed.whole:
        commits.note(run.folder, pushed.commit, exact=True)
    if not forge:
        return Delivered(remote.url, pushed, None)
    if asked.note is not None:
        commits.note(run.folder, pushed.commit, note=asked.note)
    doubts = [
        ("Warning", fault and f"pushed although {fault}"),
        ("Held files, pushed but not verified", "" if as_screened else some(list(save.held))),
        ("Files that the run had unlike the base", some(pushed.unlike)),
    ]
    opened = forge.propose(_proposal(run, save, to.branch, pushed, doubts, draft=bool(fault)))
    log.info("%s the pull request.", "Opened" if opened.is_new else "Updated")
    return Delivered(remote.url, pushed, opened.url)


def _fault(run: RunRecord) -> str:
    state = receipt.statement(run)["predicate"]["verification"]["state"]
    if state == "failed":
        return f"run {run.id} failed its verification"
    if state == "stale":
        return f"the files of run {run.id} changed after its verification"
    return "" if run.status is Status.DONE else f"run {run.id} ended as {run.status}"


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
    pushed: Pushed,
    doubts: list[tuple[str, str]],
    draft: bool,
) -> "Proposal":
    from orchestrator.forge import Proposal

    """It keeps the note of an earlier push, unless this one has its own."""
    runs, stated = save.lineage[::-1], receipt.statement(run)
    known = {commit: facts for each in runs for commit, facts in commits.notes_of(each).items()}
    notes = [known[each]["note"] for each in pushed.subjects if "note" in known.get(each, {})]
    assert pushed.base is not None
    return Proposal(
        branch=branch,
        base=pushed.base,
        title=next(iter(pushed.subjects.values())),
        note=notes[-1] if notes else "",
        summary=message.summary(runs),
        facts=[*((k, v) for k, v in doubts if v), *receipt.in_words(stated)],
        receipt=receipt.signed(stated),
        draft=draft,
    )
