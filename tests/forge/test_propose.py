"""Opening and renewing a request, against a stand-in for each forge."""

import json
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.errors import ConfigError, OrchestratorError
from orchestrator.forge.github import GitHub as GitHubClient
from orchestrator.forge.proposals import Opened
from orchestrator.guard.forge_text import END, START
from tests.support.engines import write_certificates
from tests.support.forges import GitHub, GitLab, GitServer

only_github = pytest.mark.parametrize("kind", [GitHub])


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr("tenacity.wait_exponential", lambda multiplier: lambda state: 0)


def at_first_create(server, act):
    """`act(create)` answers in the stand-in's place, once."""
    usual = server.answer

    def answer(seen):
        if seen.method != "POST":
            return usual(seen)
        server.answer = usual
        return act(lambda: usual(seen))

    server.answer = answer


def failure(propose, **changes):
    with pytest.raises(OrchestratorError) as caught:
        propose(**changes)
    assert str(caught.value).isprintable()
    return str(caught.value)


def test_a_request_is_opened_with_only_the_users_words_live(server, propose, branch):
    opened = propose()
    [request] = server.requests
    assert opened == Opened(request.url, is_new=True)
    assert (request.title, request.head, request.base) == ("Fix the parser", branch, "main")
    assert not request.draft
    assert all(part in request.body for part in ["Closes #12", "Done, ", "`r1`", '"e30="'])
    assert not any(part in request.body for part in ["#13", "@alice"])
    assert not any(server.token in f"{each.path}{each.query}{each.body}" for each in server.seen)


def test_the_same_again_writes_nothing(server, propose):
    first = propose()
    server.seen.clear()
    assert propose() == Opened(first.url, is_new=False)
    assert [each.method for each in server.seen] == ["GET"]


def test_only_our_part_is_renewed(server, propose):
    propose()
    [request] = server.requests
    request.title, request.base = "Mine", "release"
    request.body = f"Above\n{request.body}\nBelow".replace("\n", "\r\n")
    assert not propose(summary="Second", note=f"{END} pasted {START}").is_new
    propose(summary="Third")
    assert (server.requests, request.title, request.base) == ([request], "Mine", "release")
    assert request.body.startswith(f"Above\r\n{START}") and request.body.endswith(f"{END}\r\nBelow")
    assert "Third" in request.body
    assert not any(old in request.body for old in ["Done", "Second", "pasted"])


@pytest.mark.parametrize(("body", "start"), [("Mine", f"Mine\n\n{START}"), (None, START)])
def test_a_persons_own_request_is_added_to(server, propose, branch, body, start):
    request = server.add("Mine", body, branch, "main")
    assert propose() == Opened(request.url, is_new=False)
    assert request.body.startswith(start)


def test_of_several_the_one_with_our_base_is_renewed(server, propose, branch):
    other, ours = [server.add("Mine", "", branch, base) for base in ("release", "main")]
    assert (propose().url, other.body) == (ours.url, "")


def test_forks_with_the_same_branch_are_passed_over_on_every_page(server, propose, branch):
    def crowd():
        return [server.add("Theirs", "", branch, "main", from_fork=True) for _ in range(120)]

    forks, first = crowd(), propose()
    forks += crowd()
    assert first.is_new
    assert propose(summary="Second") == Opened(first.url, is_new=False)
    assert not any(each.body for each in forks)


@pytest.mark.parametrize("state", ["closed", "merged"])
def test_an_ended_request_is_repeated_only_for_a_new_commit(server, propose, branch, state):
    first = propose()
    server.end(server.requests[0], state)
    assert f"{first.url} proposed this very commit" in failure(propose)
    assert not server.requests
    server.commit(branch, {"a.txt": "c\n"})
    assert propose() == Opened(server.requests[0].url, is_new=True)


def test_two_at_once_make_one(server, propose):
    usual, both = server.answer, threading.Barrier(2)

    def answer(seen):
        if seen.method == "POST":
            both.wait(30)
        return usual(seen)

    server.answer = answer
    with ThreadPoolExecutor() as pool:
        results = sorted(pool.map(lambda _: propose(), range(2)))
    [request] = server.history
    assert results == [(request.url, False), (request.url, True)]


def test_if_the_forge_lets_two_through_the_later_gives_way(server, propose, branch):
    def slip_past(create):
        rival = server.add("Rival", "", "unseen", "main")
        reply = create()
        rival.head = branch
        return reply

    at_first_create(server, slip_past)
    opened = propose()
    [request] = server.requests
    assert (request.title, opened) == ("Rival", (request.url, False))


@pytest.mark.parametrize("reply", [None, (502, {}, b"<html>")])
@pytest.mark.parametrize("took_effect", [True, False])
def test_a_lost_reply_makes_one(server, propose, reply, took_effect):
    at_first_create(server, lambda create: (took_effect and create(), reply)[1])
    opened = propose()
    [request] = server.history
    assert opened == Opened(request.url, is_new=True)


def test_a_draft(server, propose):
    propose(draft=True)
    assert server.requests[0].draft


@only_github
def test_without_drafts_the_title_and_a_warning_say_so(server, propose, caplog):
    server.has_drafts = False
    propose(draft=True)
    assert [(each.title, each.draft) for each in server.requests] == [
        ("Draft: Fix the parser", False)
    ]
    assert "cannot have draft" in caplog.text


def test_everything_is_cut_to_the_forges_limits(server, propose):
    receipt = json.dumps({"payload": "A" * 2**21})
    propose(title="é\n" * 300, summary="é " * 2**19, receipt=receipt, draft=True)
    [request] = server.requests
    request.body = "Mine " * 1000 + request.body
    propose(summary="è " * 2**19, facts=[("Files", "x" * 2**21), ("Run", "r2")])
    assert len(request.title) == 255
    assert request.body.startswith("Mine " * 1000) and request.body.endswith(f"…\n```\n\n{END}")
    assert "`r2`" in request.body


@only_github
def test_a_full_description_is_left_alone(server, propose, branch):
    request = server.add("Mine", "x" * 65500, branch, "main")
    assert "Shorten it" in failure(propose)
    assert request.body == "x" * 65500


def test_a_missing_branch_is_named(server, propose, kind):
    said = {GitHub: "Validation Failed: base invalid", GitLab: "target_branch does not exist"}
    assert said[kind] in failure(propose, base="gone")


def test_a_wrong_token(server, propose):
    server.token = "another"
    assert "wrong or has expired" in failure(propose)
    assert len(server.seen) == 1


ACTIONS = "GitHub Actions is not permitted to create or approve pull requests."
SCOPE = {"error": "insufficient_scope", "error_description": "It needs more."}


@only_github
@pytest.mark.parametrize(
    ("status", "headers", "reply", "expected"),
    [
        (403, {}, {"message": "Resource not accessible by integration"}, "pull-requests: write"),
        (403, {}, {"message": ACTIONS}, "Allow GitHub Actions to create"),
        (403, {}, SCOPE, "(insufficient_scope: It needs more)"),
        (403, {}, {"message": "API rate limit exceeded"}, "rate limit: push again later"),
        (429, {"Retry-After": "30"}, None, "push again in 30 s"),
        (404, {}, {"message": "Not Found"}, "Check the remote's URL"),
        (503, {}, [[1]], "(Service Unavailable). Push again later"),
        (200, {}, {"welcome": 1}, "not a reply of its API"),
        (400, {}, {"message": "a\n\x1b[2J\u202e"}, r"(a\n\x1b[2J\u202e)"),
    ],
)
def test_a_refusal_says_the_mend(server, propose, status, headers, reply, expected):
    server.answer = lambda seen: (status, headers, json.dumps(reply).encode())
    assert expected in failure(propose)


@only_github
@pytest.mark.parametrize("padding", [0, 280])
def test_an_echoed_token_is_not_shown(server, propose, padding):
    echo = json.dumps({"message": "x" * padding + server.token}).encode()
    server.answer = lambda seen: (400, {}, echo)
    message = failure(propose)
    assert "[token]" in message and "made-up" not in message


def test_no_redirect_is_followed(server, propose, tmp_path):
    with GitServer(tmp_path / "elsewhere") as elsewhere:
        server.answer = lambda seen: (307, {"Location": elsewhere.url}, b"")
        assert "git remote set-url" in failure(propose)
        assert not elsewhere.seen


class TestOverTls:
    @pytest.fixture
    def tls(self, tmp_path):
        write_certificates(tmp_path)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tmp_path / "server-cert.pem", tmp_path / "server-key.pem")
        return context

    @only_github
    def test_the_token_goes_only_to_a_trusted_server(self, server, propose, tmp_path, monkeypatch):
        assert "CERTIFICATE_VERIFY_FAILED" in failure(propose)
        assert not server.seen
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert propose().url.startswith("https://")


@only_github
def test_the_companys_proxy_is_used_and_sees_no_token(server, propose, tmp_path, monkeypatch):
    with GitServer(tmp_path / "proxy") as proxy:
        monkeypatch.setenv("ALL_PROXY", proxy.origin)
        monkeypatch.delenv("no_proxy")
        propose()
        assert not proxy.seen  # loopback is reached directly
        monkeypatch.setattr(
            "orchestrator.egress.company.CompanyProxy.url_for", lambda *_: proxy.origin
        )
        forge = GitHubClient(server.api.replace("http:", "https:"), "acme/app", server.token)
        assert "No answer" in failure(lambda: forge._tip("main"))
        [seen] = proxy.seen
        assert seen.method == "CONNECT" and server.token not in str(seen.headers)


@only_github
def test_an_unusable_proxy_is_not_bypassed(server, propose, monkeypatch):
    monkeypatch.setattr(
        "orchestrator.egress.company.CompanyProxy.url_for", lambda *_: "ftp://[::1]"
    )
    with pytest.raises(ConfigError, match="HTTPS_PROXY"):
        propose()
    assert not server.seen
