"""Keeps one request open for a branch, on either forge, however often it is asked to."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import tenacity

from orchestrator.errors import OrchestratorError
from orchestrator.forge.api import Api, ForgeError
from orchestrator.guard.forge_text import around_ours, description
from orchestrator.text import one_line

ATTEMPTS = 3
PAGE_SIZE, MAX_PAGES = 100, 20
MAX_TITLE = 255  # GitLab's; GitHub takes one more
MIN_ROOM = 1000


@dataclass(frozen=True)
class Proposal:
    branch: str
    base: str
    title: str
    """Already defused, or the user's own words: sent as it is, cut to the limit."""
    note: str
    """The user's own Markdown, sent as it is. It may be empty."""
    summary: str
    """The agent's words, which are untrusted."""
    facts: Sequence[tuple[str, str]]
    """Each has our label and an untrusted value."""
    receipt: str
    """One line of JSON. It is left out if it does not fit."""
    draft: bool


class Opened(NamedTuple):
    url: str
    is_new: bool


class Request(NamedTuple):
    """A pull request or a merge request."""

    number: int
    url: str
    body: str
    base: str
    commit: str | None
    is_open: bool
    from_fork: bool


class Forge(ABC):
    """One project on a forge."""

    PUBLIC: ClassVar[str]
    JOB_VARIABLES: ClassVar[tuple[str, str]]
    """Where a CI job finds the address of its forge, and of that one's API."""
    TOKEN_VARIABLES: ClassVar[tuple[str, ...]]
    PERMISSION: ClassVar[str]
    MAX_BODY_BYTES: ClassVar[int]

    def __init__(self, api: str, project: str, token: str) -> None:
        self.api, self.project, self.token = api, project, token
        self._call = Api(api, token, self.PERMISSION).call

    def propose(self, proposal: Proposal) -> Opened:
        """Open a request, or renew our part of the open one's description and nothing else.

        Raises OrchestratorError if one for the very same commit has been closed or merged.
        """
        may_have_created = False

        @tenacity.retry(
            retry=tenacity.retry_if_exception(_is_worth_another_look),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=tenacity.wait_exponential(multiplier=0.5),
            reraise=True,
        )
        def attempt() -> Opened:
            nonlocal may_have_created
            earlier = self._requests(proposal.branch)
            if found := [each for each in earlier if each.is_open]:
                # A person may have given it another base.
                request = min(found, key=lambda each: (each.base != proposal.base, each.number))
                self._renew(request, proposal)
                return Opened(one_line(request.url), may_have_created)
            self._refuse_repeat(earlier, proposal)
            try:
                created = self._create(proposal, self._ours(proposal, self.MAX_BODY_BYTES))
            except ForgeError as error:
                may_have_created |= error.is_unanswered
                raise
            kept = self._give_way(created, proposal.branch)
            return Opened(one_line(kept.url), kept is created)

        return attempt()

    def _requests(self, branch: str) -> list[Request]:
        """Those from this project's own branch, in any state."""
        found: list[Request] = []
        for number in range(1, MAX_PAGES + 1):
            found += (page := self._page(branch, number))
            if len(page) < PAGE_SIZE:
                break
        return [each for each in found if not each.from_fork]

    def _ours(self, proposal: Proposal, room: int) -> str:
        return description(proposal.note, proposal.summary, proposal.facts, proposal.receipt, room)

    def _renew(self, request: Request, proposal: Proposal) -> None:
        before, after = around_ours(request.body)
        if (room := self.MAX_BODY_BYTES - len((before + after).encode())) < MIN_ROOM:
            raise OrchestratorError(
                f"The description of {one_line(request.url)} has no room for this run's facts. "
                "Shorten it, and push again."
            )
        if (body := before + self._ours(proposal, room) + after) != request.body:
            self._describe(request.number, body)

    def _refuse_repeat(self, ended: list[Request], proposal: Proposal) -> None:
        tip = ended and self._tip(proposal.branch)
        for each in ended:
            if (each.commit, each.base) == (tip, proposal.base):
                raise OrchestratorError(
                    f"{one_line(each.url)} proposed this very commit, and has been closed or "
                    "merged. Reopen it, or push to another branch."
                )

    def _give_way(self, created: Request, branch: str) -> Request:
        """Two that are created at the same moment can both pass the forge's check for a twin."""
        with suppress(ForgeError):
            for each in sorted(self._requests(branch), key=lambda each: each.number):
                if each.is_open and each.base == created.base and each.number < created.number:
                    self._close(created.number)
                    return each
        return created

    @staticmethod
    @abstractmethod
    def usual_api(url: str) -> str: ...

    @abstractmethod
    def _page(self, branch: str, number: int) -> list[Request]: ...

    @abstractmethod
    def _tip(self, branch: str) -> str: ...

    @abstractmethod
    def _create(self, proposal: Proposal, body: str) -> Request: ...

    @abstractmethod
    def _describe(self, number: int, body: str) -> None: ...

    @abstractmethod
    def _close(self, number: int) -> None: ...


def title_of(proposal: Proposal, *, say_draft: bool) -> str:
    return one_line(
        one_line(f"Draft: {proposal.title}" if say_draft else proposal.title), MAX_TITLE
    )


def _is_worth_another_look(error: BaseException) -> bool:
    if not isinstance(error, ForgeError):
        return False
    return error.is_unanswered or error.code == 409 or "already exists" in error.said
