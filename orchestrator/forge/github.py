"""Pull requests in GitHub's REST API. No version is asked for: these fields are in all of them."""

import logging
from urllib.parse import quote

from pydantic import AliasPath, BaseModel, Field

from orchestrator.forge.api import ForgeError
from orchestrator.forge.proposals import PAGE_SIZE, Forge, Proposal, Request, title_of

log = logging.getLogger(__name__)


class _Pull(BaseModel):
    number: int
    html_url: str
    state: str
    body: str | None
    base: str = Field(validation_alias=AliasPath("base", "ref"))
    commit: str = Field(validation_alias=AliasPath("head", "sha"))
    source: int | None = Field(default=None, validation_alias=AliasPath("head", "repo", "id"))
    """None if it was a fork that has been deleted."""
    target: int = Field(validation_alias=AliasPath("base", "repo", "id"))

    def request(self) -> Request:
        return Request(
            self.number,
            self.html_url,
            self.body or "",
            self.base,
            self.commit,
            is_open=self.state == "open",
            from_fork=self.source != self.target,
        )


class _Reference(BaseModel):
    commit: str = Field(validation_alias=AliasPath("object", "sha"))


class GitHub(Forge):
    PUBLIC = "https://github.com"
    JOB_VARIABLES = ("GITHUB_SERVER_URL", "GITHUB_API_URL")
    TOKEN_VARIABLES = ("GH_TOKEN", "GITHUB_TOKEN")
    PERMISSION = "the permissions `pull-requests: write` and `contents: read`, or the scope `repo`"
    MAX_BODY_BYTES = 65536  # GitHub counts characters, which are never more

    @staticmethod
    def usual_api(url: str) -> str:
        is_cloud = url == GitHub.PUBLIC or url.endswith(".ghe.com")
        return url.replace("://", "://api.") if is_cloud else f"{url}/api/v3"

    @property
    def _pulls(self) -> str:
        return f"/repos/{self.project}/pulls"

    def _page(self, branch: str, number: int) -> list[Request]:
        head = f"{self.project.partition('/')[0]}:{branch}"
        page = self._call(
            list[_Pull], "GET", self._pulls, state="all", head=head, per_page=PAGE_SIZE, page=number
        )
        return [each.request() for each in page]

    def _tip(self, branch: str) -> str:
        path = f"/repos/{self.project}/git/ref/heads/{quote(branch)}"
        return self._call(_Reference, "GET", path).commit

    def _create(self, proposal: Proposal, body: str) -> Request:
        def post(*, draft: bool) -> Request:
            title = title_of(proposal, say_draft=proposal.draft and not draft)
            given = {"title": title, "body": body, "head": proposal.branch, "base": proposal.base}
            return self._call(_Pull, "POST", self._pulls, **given, draft=draft).request()

        try:
            return post(draft=proposal.draft)
        except ForgeError as error:
            if "Draft pull requests are not supported" not in error.said:
                raise
        log.warning("%s cannot have draft pull requests, so only the title says so.", self.project)
        return post(draft=False)

    def _describe(self, number: int, body: str) -> None:
        self._call(_Pull, "PATCH", f"{self._pulls}/{number}", body=body)

    def _close(self, number: int) -> None:
        self._call(_Pull, "PATCH", f"{self._pulls}/{number}", state="closed")
