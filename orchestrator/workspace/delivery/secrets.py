"""Searches changes and text for secrets, with Kingfisher's rules and the values of the host.

Kingfisher is given bytes and no path, and nothing here asks it to validate a finding or to obey a
comment. It lets go of the GIL as it works. Text can be made on which it takes quadratic time, so
it gets time in proportion to the text, and what it does not finish is held.

Over 8,034 commits of httpx, Express, GitHub's CLI, Anthropic's Python SDK, boto3 and PyJWT, it held
12 files, all of them private keys in PyJWT's tests and docs.
"""

import functools
import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

import platformdirs

from orchestrator.guard.files import leaks
from orchestrator.guard.files.leaks import Finding
from orchestrator.guard.files.tree import Change, Entry
from orchestrator.guard.model import choice
from orchestrator.guard.policy.redaction import MARK, Redactor
from orchestrator.state_folder import APP
from orchestrator.store.saves import Save
from orchestrator.store.shelves import Content

if TYPE_CHECKING:
    import kingfisher_sdk

log = logging.getLogger(__name__)

SECONDS = 10.0
"""The processor time that one search may take, besides a second for each megabyte."""
_VARIABLES = (*choice.KEYS, "GH_TOKEN", "GITHUB_TOKEN", "GH_ENTERPRISE_TOKEN", "GITLAB_TOKEN")
_MAX_IN_TEXT = 100
_loading = threading.Lock()


def secrets_in_changes(
    changes: Mapping[str, Change], content: Content, redactor: Redactor
) -> dict[str, str]:
    """Each path that gains a secret, with the reason. This blocks."""
    return SecretWatch().reasons(changes, content, redactor)


def without_secrets(text: str, redactor: Redactor) -> str:
    """Without all that `redactor` takes out, too. Text that cannot be searched goes whole."""
    data = text.encode(errors="replace")
    try:
        found = _Search(_known(redactor)).findings([data], companions=True)
        values = [finding.value for finding in islice(found, _MAX_IN_TEXT + 1)]
    except _Unfinished:
        return MARK
    if len(values) > _MAX_IN_TEXT:
        return MARK
    for value in values:
        redactor = redactor.including(value.decode(errors="replace"))
    return redactor.excerpt(data.decode(), len(text))


class SecretWatch:
    """Follows one run's changes from save to save, and reads only what is new in them."""

    def __init__(self, earlier: Save | None = None) -> None:
        """`earlier` is the save that the run resumes, whose run may have known other values."""
        held, changes = (earlier.held, earlier.changes) if earlier else ({}, {})
        self._inherited = {
            new.oid: why.rpartition(", and ")[2]
            for path, why in held.items()
            if why.endswith(leaks.KNOWN) and (new := changes[path].new)
        }
        self._known = frozenset[bytes]()
        self._deleted = set[str]()
        self._clean = set[str]()  # content with no secret at all
        self._judged: dict[tuple[str | None, str], str | None] = {}  # the rest, old and new

    def reasons(
        self, changes: Mapping[str, Change], content: Content, redactor: Redactor
    ) -> dict[str, str]:
        """A secret is not added if it was in that file before, or in one that is now deleted."""
        known = _known(redactor)
        deleted = {old.oid: old for old, new in changes.values() if old and not new}
        clean = self._clean if known == self._known else set()
        judged = self._judged if (known, set(deleted)) == (self._known, self._deleted) else {}
        search = _Search(known)

        def secrets_of(entries: Iterable[Entry]) -> set[bytes]:
            values = set[bytes]()
            for entry in entries:
                with suppress(_Unfinished):
                    values.update(each.identity for each in search.findings(content.pieces(entry)))
            return values

        moved = functools.cache(lambda: secrets_of(deleted.values()))

        def judge(old: Entry | None, new: Entry) -> str | None:
            before = None
            try:
                for finding in search.findings(content.pieces(new)):
                    before = secrets_of(filter(None, [old])) if before is None else before
                    if finding.identity not in before and finding.identity not in moved():
                        return finding.reason
            except _Unfinished:
                return leaks.UNSCANNED
            if before is None:
                clean.add(new.oid)
            return None

        reasons, current = {}, {}
        for path, (old, new) in changes.items():
            if not new or new.oid in clean or new.oid in deleted or (old and old.oid == new.oid):
                continue
            pair = old.oid if old else None, new.oid
            if pair not in judged:
                judged[pair] = self._inherited.get(new.oid) or judge(old, new)
            current[pair] = judged[pair]
            if why := judged[pair]:
                reasons[path] = why
        self._known, self._deleted, self._judged = known, set(deleted), current
        self._clean = clean & {new.oid for _, new in changes.values() if new}
        return reasons


class _Unfinished(Exception):
    pass


class _Search:
    """Any number of files, which share one allowance of time. None may use over half the rest."""

    def __init__(self, known: frozenset[bytes]) -> None:
        self._known, self._seconds = known, SECONDS

    def findings(self, pieces: Iterable[bytes], *, companions: bool = False) -> Iterator[Finding]:
        """`companions` adds what is a secret only beside another, like half of an AWS key."""
        for window in leaks.windows(pieces):
            yield from leaks.own_findings(window, self._known)
            found = self._scan(window.data) if leaks.may_hold_a_token(window.data) else []
            counted = [
                (each, kind)
                for each in found
                if each.location["start_offset"] < window.end
                and (kind := leaks.kind_of(each.rule_id, each.secret.encode()))
            ]
            companions_count = companions and any(each.visible for each, _ in counted)
            yield from sorted(
                Finding(window.lines_before + each.location["line"], kind, each.secret.encode())
                for each, kind in counted
                if each.visible or companions_count
            )

    def _scan(self, data: bytes) -> "list[kingfisher_sdk.Finding]":
        with _loading:
            scanner = _scanner()
        if scanner is None:
            raise _Unfinished
        self._seconds += len(data) / 2**20
        began = time.thread_time()
        try:
            return scanner.scan(data, timeout=max(self._seconds / 2, 0.001))
        except (TimeoutError, RuntimeError):
            raise _Unfinished from None
        finally:
            self._seconds -= time.thread_time() - began


@functools.cache
def _scanner() -> "kingfisher_sdk.Scanner | None":
    """A scanner that does not load must not cost a run its save."""
    try:
        from kingfisher_sdk import Rules, Scanner

        # The second half of an AWS key is a rule of medium confidence.
        rules = Rules(confidence="medium", cache_dir=platformdirs.user_cache_path(APP) / "rules")
        return Scanner(rules, base64=False)
    except (ImportError, RuntimeError, ValueError) as error:
        log.warning(
            "Files that may have a secret are held, as the scanner did not load: %s. "
            "Reinstall kingfisher-secret-scanner.",
            error,
        )
        return None


def _known(redactor: Redactor) -> frozenset[bytes]:
    for name in _VARIABLES:
        redactor = redactor.including(os.environ.get(name, ""))
    return leaks.telling(redactor.spellings)
