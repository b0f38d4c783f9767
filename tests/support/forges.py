"""A real git server on loopback, and stand-ins for GitHub and GitLab on top of it.

tests/forge/test_published.py holds the stand-ins to the forges' published APIs.
"""

import base64
import json
import os
import re
import secrets
import subprocess
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

_PLAIN_GIT = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
_HELPER = '!f() { echo username=token; echo "password=$GIT_SERVER_TOKEN"; }; f'
OWN_ID, FORK_ID = 7, 8


@dataclass
class Seen:
    """One HTTP request, and what was sent back."""

    method: str
    path: str
    query: str
    headers: Message
    body: bytes
    status: int = 0
    reply: bytes = b""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, owner = urlsplit(self.path), self.server.owner
        seen = Seen(self.command, url.path, url.query, self.headers, self._body())
        owner.seen.append(seen)
        if not (answer := owner.answer(seen)):
            return  # hang up
        seen.status, headers, seen.reply = answer
        self.send_response(seen.status)
        for name, value in {**headers, "Content-Length": len(seen.reply)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(seen.reply)

    do_POST = do_PUT = do_PATCH = do_CONNECT = do_GET

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def log_message(self, *args):
        pass


class GitServer:
    """Serves the bare repositories in `folder` to whoever has `token` as their password.

    It makes one, empty, whose default branch is main. `seen` has every HTTP request. With `tls`,
    a server's SSLContext, it speaks https.
    """

    def __init__(self, folder, project="acme/app", tls=None):
        self.folder, self.project, self._tls = Path(folder), project, tls
        self.token = f"made-up-{secrets.token_hex(12)}"
        self.seen = []
        self.repository = self.folder / f"{project}.git"
        self.repository.mkdir(parents=True, exist_ok=True)
        self.git("init", "--bare", "--initial-branch=main")

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        self.origin = f"{'https' if self._tls else 'http'}://127.0.0.1:{self._server.server_port}"
        self.url = f"{self.origin}/{self.project}.git"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    @property
    def environment(self):
        """With these variables, git finds the token through a credential helper."""
        return {
            "GIT_SERVER_TOKEN": self.token,
            "GIT_CONFIG_COUNT": "2",
            "GIT_CONFIG_KEY_0": "credential.helper",
            "GIT_CONFIG_VALUE_0": "",  # forgets the developer's own
            "GIT_CONFIG_KEY_1": f"credential.{self.origin}.helper",
            "GIT_CONFIG_VALUE_1": _HELPER,
            "GIT_TERMINAL_PROMPT": "0",
            "no_proxy": "127.0.0.1",
        }

    @property
    def bytes_sent(self):
        return sum(len(each.reply) for each in self.seen)

    @property
    def bytes_received(self):
        return sum(len(each.body) for each in self.seen)

    def git(self, *args, input=""):
        """What git prints when run in the bare repository."""
        command = ["git", f"--git-dir={self.repository}", *args]
        return subprocess.check_output(command, input=input, text=True, env=_PLAIN_GIT).strip()

    def tip(self, branch):
        """The commit at the tip of the branch, or None."""
        listed = self.git("for-each-ref", "--format=%(refname:strip=2) %(objectname)", "refs/heads")
        return dict(line.split() for line in listed.splitlines()).get(branch)

    def commit(self, branch, files):
        """Add a commit that writes these texts, by path. A new branch starts from main."""
        parent = self.tip(branch) or self.tip("main")
        script = f"commit refs/heads/{branch}\ncommitter A <a@example.com> now\ndata 6\nChange\n"
        script += f"from {parent}\n" if parent else ""
        for path, text in files.items():
            script += f"M 100644 inline {path}\ndata {len(text.encode())}\n{text}\n"
        self.git("fast-import", "--quiet", "--date-format=now", input=script)
        return self.tip(branch)

    def answer(self, seen):
        """The status, the headers and the body. None hangs up."""
        scheme, _, login = seen.headers.get("Authorization", "").partition(" ")
        if scheme != "Basic" or base64.b64decode(login).decode().partition(":")[2] != self.token:
            return 401, {"WWW-Authenticate": 'Basic realm="git"'}, b""
        variables = _PLAIN_GIT | {
            "GIT_PROJECT_ROOT": str(self.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": seen.headers.get("Git-Protocol", ""),
            "REMOTE_USER": "token",
            "REQUEST_METHOD": seen.method,
            "PATH_INFO": unquote(seen.path),
            "QUERY_STRING": seen.query,
            "CONTENT_TYPE": seen.headers.get("Content-Type", ""),
            "CONTENT_LENGTH": str(len(seen.body)),
            "HTTP_CONTENT_ENCODING": seen.headers.get("Content-Encoding", ""),
        }
        done = subprocess.run(
            ["git", "http-backend"], input=seen.body, env=variables, capture_output=True
        )
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return int(headers.pop("Status", "200")[:3]), headers, body


@dataclass
class Request:
    """A pull request or a merge request."""

    number: int
    url: str
    title: str
    body: str | None
    head: str
    base: str
    draft: bool = False
    from_fork: bool = False
    state: str = "open"
    last_commit: str | None = None
    """Where its branch stood when it ended."""


class _Forge(GitServer):
    """`history` has every request, open or not. A test may replace `answer` to bring in faults."""

    def __init__(self, folder, project="acme/app", tls=None):
        super().__init__(folder, project, tls)
        self.history = []
        self._lock = threading.Lock()

    @property
    def api(self):
        return self.origin + self.API

    @property
    def requests(self):
        return [each for each in self.history if each.state == "open"]

    def add(self, title, body, head, base, **more):
        """Open one, as a person might."""
        number = len(self.history) + 1
        url = f"{self.origin}/{self.project}/{self.PAGE}/{number}"
        self.history.append(Request(number, url, title, body, head, base, **more))
        return self.history[-1]

    def end(self, request, state="closed"):
        """Mark it as "closed" or "merged"."""
        request.state, request.last_commit = state, self.tip(request.head)

    def answer(self, seen):
        if not seen.path.startswith(f"{self.API}/"):
            return super().answer(seen)
        given = json.loads(seen.body) if seen.body else dict(parse_qsl(seen.query))
        with self._lock:
            status, reply = self._route(seen, given)
        return status, {"Content-Type": "application/json"}, json.dumps(reply).encode()

    def _route(self, seen, given):
        if not self._is_authorised(seen.headers):
            return 401, {"message": self.UNAUTHORISED}
        for pattern, name in self.ROUTES.items():
            found = re.fullmatch(pattern, f"{seen.method} {seen.path.removeprefix(self.API)}")
            if found and unquote(found[1]) == self.project:
                return getattr(self, name)(given, *map(unquote, found.groups()[1:]))
        return 404, {"message": self.NOT_FOUND}

    def _page(self, requests, given, usual_size):
        size = min(int(given.get("per_page", usual_size)), 100)
        start = (int(given.get("page", 1)) - 1) * size
        return 200, [self._shown(each) for each in requests[::-1][start : start + size]]

    def _update(self, given, number):
        if refusal := self._too_long(given):
            return refusal
        request = self.history[int(number) - 1]
        request.title = given.get("title", request.title)
        request.body = given.get(self.BODY, request.body)
        if self.CLOSING in given.items():
            self.end(request)
        return 200, self._shown(request)

    def _twin(self, head, base):
        own = (each for each in self.requests if not each.from_fork)
        return next((each for each in own if (each.head, each.base) == (head, base)), None)

    def _commit_of(self, request):
        return "f" * 40 if request.from_fork else request.last_commit or self.tip(request.head)


class GitHub(_Forge):
    API, PAGE = "/api/v3", "pull"
    BODY, CLOSING = "body", ("state", "closed")
    UNAUTHORISED, NOT_FOUND = "Bad credentials", "Not Found"
    ROUTES = {  # noqa: RUF012
        r"GET /repos/([^/]+/[^/]+)/pulls": "_list",
        r"POST /repos/([^/]+/[^/]+)/pulls": "_create",
        r"PATCH /repos/([^/]+/[^/]+)/pulls/(\d+)": "_update",
        r"GET /repos/([^/]+/[^/]+)/git/ref/heads(?:/|%2F)(.+)": "_branch",
    }
    has_drafts = True

    @property
    def environment(self):
        """As in a job of GitHub Actions."""
        job = {"GITHUB_SERVER_URL": self.origin, "GITHUB_API_URL": self.api}
        return super().environment | job | {"GITHUB_TOKEN": self.token, "GH_TOKEN": ""}

    def _is_authorised(self, headers):
        return headers["Authorization"] in (f"Bearer {self.token}", f"token {self.token}")

    def _list(self, given):
        state = given.get("state", "open")
        found = [each for each in self.history if state in ("all", self._state(each))]
        # A head with no owner filters nothing. A fork may have the same owner.
        owner, colon, branch = given.get("head", "").partition(":")
        if colon:
            is_owner = self.project.startswith(f"{owner}/")
            found = [each for each in found if is_owner and each.head == branch]
        return self._page(found, given, 30)

    def _create(self, given):
        head, base, draft = given["head"].rpartition(":")[2], given["base"], given.get("draft")
        for field, branch in [("base", base), ("head", head)]:
            if not self.tip(branch):
                return self._invalid(field=field, code="invalid")
        if not given.get("title"):
            return self._invalid(field="title", code="missing_field")
        if refusal := self._too_long(given):
            return refusal
        if self._twin(head, base):
            owner = self.project.partition("/")[0]
            return self._invalid(message=f"A pull request already exists for {owner}:{head}.")
        if not self.git("rev-list", f"refs/heads/{base}..refs/heads/{head}"):
            return self._invalid(message=f"No commits between {base} and {head}")
        if draft and not self.has_drafts:
            return self._invalid(
                message="Draft pull requests are not supported in this repository."
            )
        request = self.add(given["title"], given.get("body"), head, base, draft=bool(draft))
        return 201, self._shown(request)

    def _branch(self, given, branch):
        if not (tip := self.tip(branch)):
            return 404, {"message": self.NOT_FOUND}
        return 200, {"ref": f"refs/heads/{branch}", "object": {"type": "commit", "sha": tip}}

    def _too_long(self, given):
        for field, most in [("title", 256), ("body", 65536)]:
            if len(given.get(field) or "") > most:
                return self._invalid(message=f"{field} is too long (maximum is {most} characters)")
        return None

    def _invalid(self, code="custom", **error):
        errors = [{"resource": "PullRequest", "code": code, **error}]
        return 422, {"message": "Validation Failed", "errors": errors}

    def _state(self, request):
        return "open" if request.state == "open" else "closed"

    def _shown(self, request):
        source = {"id": FORK_ID if request.from_fork else OWN_ID}
        return {
            "id": 1000 + request.number,
            "number": request.number,
            "html_url": request.url,
            "state": self._state(request),
            "title": request.title,
            "body": request.body,
            "draft": request.draft,
            "head": {"ref": request.head, "sha": self._commit_of(request), "repo": source},
            "base": {"ref": request.base, "repo": {"id": OWN_ID}},
        }


class GitLab(_Forge):
    API, PAGE = "/api/v4", "-/merge_requests"
    BODY, CLOSING = "description", ("state_event", "close")
    UNAUTHORISED, NOT_FOUND = "401 Unauthorized", "404 Project Not Found"
    ROUTES = {  # noqa: RUF012
        r"GET /projects/([^/]+)/merge_requests": "_list",
        r"POST /projects/([^/]+)/merge_requests": "_create",
        r"PUT /projects/([^/]+)/merge_requests/(\d+)": "_update",
        r"GET /projects/([^/]+)/repository/branches/([^/]+)": "_branch",
    }

    @property
    def environment(self):
        """As in a job of GitLab CI that has been given a token."""
        job = {"CI_SERVER_URL": self.origin, "CI_API_V4_URL": self.api}
        return super().environment | job | {"GITLAB_TOKEN": self.token}

    def _is_authorised(self, headers):
        bearer = headers["Authorization"] == f"Bearer {self.token}"
        return bearer or headers["Private-Token"] == self.token

    def _list(self, given):
        found = [
            each
            for each in self.history
            if given.get("state", "all") in ("all", self._state(each))
            and given.get("source_branch", each.head) == each.head
        ]
        return self._page(found, given, 20)

    def _create(self, given):
        for field in ("title", "source_branch", "target_branch"):
            if not given.get(field):
                return 400, {"error": f"{field} is missing"}
        head, base, title = given["source_branch"], given["target_branch"], given["title"]
        for field in ("source_branch", "target_branch"):
            if not self.tip(given[field]):
                return 400, {"message": {field: ["does not exist"]}}
        if refusal := self._too_long(given):
            return refusal
        if twin := self._twin(head, base):
            exists = "Another open merge request already exists for this source branch"
            return 409, {"message": [f"{exists}: !{twin.number}"]}
        draft = title.lower().startswith(("draft:", "[draft]", "(draft)"))
        return 201, self._shown(self.add(title, given.get("description"), head, base, draft=draft))

    def _branch(self, given, branch):
        if not (tip := self.tip(branch)):
            return 404, {"message": "404 Branch Not Found"}
        return 200, {"name": branch, "commit": {"id": tip}}

    def _too_long(self, given):
        if len(given.get("title", "")) > 255:
            return 400, {"message": {"title": ["is too long (maximum is 255 characters)"]}}
        if len(given.get("description", "").encode()) > 2**20:
            return 400, {"message": {"description": ["is too long"]}}
        return None

    def _state(self, request):
        return "opened" if request.state == "open" else request.state

    def _shown(self, request):
        return {
            "id": 1000 + request.number,
            "iid": request.number,
            "web_url": request.url,
            "state": self._state(request),
            "title": request.title,
            "description": request.body,
            "draft": request.draft,
            "sha": self._commit_of(request),
            "source_branch": request.head,
            "target_branch": request.base,
            "source_project_id": FORK_ID if request.from_fork else OWN_ID,
            "target_project_id": OWN_ID,
        }
