"""Git URLs as people write them, and as they must never reach git."""

import pytest

from orchestrator import ConfigError
from orchestrator.guard.remote import Remote

SITE = "https://git.example.com/acme/app"


@pytest.mark.parametrize(
    ("text", "url", "ref", "login"),
    [
        (SITE, SITE, None, None),
        (f" {SITE}.git#release/1.x\n", f"{SITE}.git", "release/1.x", None),
        (f"{SITE}#", SITE, None, None),
        (f"{SITE}#refs/pull/1/head", SITE, "refs/pull/1/head", None),
        (f"{SITE}#fix#12", SITE, "fix#12", None),
        ("HTTPS://git.example.com/acme/app", SITE, None, None),
        ("https://me:p%40ss@git.example.com/acme/app#v1", SITE, "v1", ("me", "p@ss")),
        (
            "https://me@example.com:pw@git.example.com/acme/app",
            SITE,
            None,
            ("me@example.com", "pw"),
        ),
        ("https://token@git.example.com/acme/app", SITE, None, ("token", "")),
        ("git@git.example.com:acme/app.git#main", "git@git.example.com:acme/app.git", "main", None),
        ("ssh://git@[::1]:2222/app", "ssh://git@[::1]:2222/app", None, None),
        ("file:///srv/my app.git", "file:///srv/my app.git", None, None),
    ],
)
def test_a_url(text, url, ref, login):
    remote = Remote.parse(text)
    assert (remote.url, remote.ref, remote.login) == (url, ref, login)
    assert Remote.parse(str(remote)) == remote
    assert "login" not in repr(remote)


@pytest.mark.parametrize(
    "text",
    ["", "repo", "./a:b", "/srv/a://b#c", "C:\\repo", "ext::sh", "-oProxyCommand=x:y", "a/b"],
)
def test_no_url(text):
    assert Remote.parse(text) is None


@pytest.mark.parametrize(
    "text",
    [
        "ext::https://git.example.com/app",
        "fd://3/app",
        "ssh://-oProxyCommand=x/app",
        "ssh://-o@git.example.com/app",
        "ssh://git:hunter2@git.example.com/app",
        "https://me:hunter2/x@git.example.com/app",
        "https://me:hunter2#x@git.example.com/app",
        "https://me:hunter2%0ahost=x@git.example.com/app",
        "https://git.example.com",
        f"{SITE}?token=hunter2",
        *(f"{SITE}#{ref}" for ref in ["--upload-pack=x", "+a", "a:b", "*", "a b", "a~1", "a\x1b"]),
    ],
)
def test_what_is_refused_repeats_no_secret(text):
    with pytest.raises(ConfigError, match="git URL cannot be used") as refusal:
        Remote.parse(text)
    assert "hunter2" not in str(refusal.value)
