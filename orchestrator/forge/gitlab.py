"""Merge requests in version 4 of GitLab's REST API."""

from urllib.parse import quote

from pydantic import AliasPath, BaseModel, Field

from orchestrator.forge.proposals import PAGE_SIZE, Forge, Proposal, Request, title_of


class _Merge(BaseModel):
    iid: int
    web_url: str
    state: str
    description: str | None
    target_branch: str
    sha: str | None
    source_project_id: int | None
    target_project_id: int

    def request(self) -> Request:
        return Request(
            self.iid,
            self.web_url,
            self.description or "",
            self.target_branch,
            self.sha,
            is_open=self.state == "opened",
            from_fork=self.source_project_id != self.target_project_id,
        )


class _Branch(BaseModel):
    commit: str = Field(validation_alias=AliasPath("commit", "id"))


class GitLab(Forge):
    PUBLIC = "https://gitlab.com"
    JOB_VARIABLES = ("CI_SERVER_URL", "CI_API_V4_URL")
    TOKEN_VARIABLES = ("GITLAB_TOKEN",)
    PERMISSION = "the scope `api` and the role Developer, which CI_JOB_TOKEN has not"
    MAX_BODY_BYTES = 2**20

    @staticmethod
    def usual_api(url: str) -> str:
        return f"{url}/api/v4"

    @property
    def _root(self) -> str:
        return f"/projects/{quote(self.project, safe='')}"

    def _page(self, branch: str, number: int) -> list[Request]:
        path, wanted = f"{self._root}/merge_requests", {"state": "all", "source_branch": branch}
        page = self._call(list[_Merge], "GET", path, **wanted, per_page=PAGE_SIZE, page=number)
        return [each.request() for each in page]

    def _tip(self, branch: str) -> str:
        path = f"{self._root}/repository/branches/{quote(branch, safe='')}"
        return self._call(_Branch, "GET", path).commit

    def _create(self, proposal: Proposal, body: str) -> Request:
        return self._call(
            _Merge,
            "POST",
            f"{self._root}/merge_requests",
            title=title_of(proposal, say_draft=proposal.draft),  # the only way to make a draft
            description=body,
            source_branch=proposal.branch,
            target_branch=proposal.base,
        ).request()

    def _describe(self, number: int, body: str) -> None:
        self._call(_Merge, "PUT", f"{self._root}/merge_requests/{number}", description=body)

    def _close(self, number: int) -> None:
        self._call(_Merge, "PUT", f"{self._root}/merge_requests/{number}", state_event="close")
