"""Finds the forge and the token for a remote's URL, which a hostile workspace may have chosen.

The URL only picks among forges that the host knows, and gives the project's path. Where a token
goes is never taken from it.
"""

import os
import re
from collections.abc import Callable
from urllib.parse import urlsplit

import anyio
from pydantic import ValidationError

from orchestrator.config import SandboxConfig
from orchestrator.config.forges import ForgeSettings, web_address
from orchestrator.config.hosts import Target
from orchestrator.egress.credentials import Credential
from orchestrator.errors import ConfigError
from orchestrator.forge.github import GitHub
from orchestrator.forge.gitlab import GitLab
from orchestrator.forge.proposals import Forge

_KINDS: dict[str, type[Forge]] = {"github": GitHub, "gitlab": GitLab}
_USER = r"(?:[\w.~%+-]+@)?"
_URL = re.compile(rf"(?P<scheme>https?|ssh)://{_USER}(?P<host>[^/@]+)/(?P<path>.*)", re.ASCII)
_SCP = re.compile(rf"(?P<scheme>){_USER}(?P<host>\[[^\]/]+\]|[^:/@]+):/?(?P<path>.*)", re.ASCII)
_PATH = re.compile(r"[\w.+-]+(?:/[\w.+-]+)+", re.ASCII)


def forge_of(
    remote_url: str, config: SandboxConfig, git_password: Callable[[], str | None]
) -> Forge:
    """Makes no request. Raises ConfigError if the forge or its token is unknown."""
    origin, host, path = _parts(remote_url)
    for known in [*config.forges, *map(_home, _KINDS), *map(_public, _KINDS)]:
        if known and (project := _project(known, origin, host, path)):
            kind = _KINDS[known.kind]
            if "/" not in project or (kind is GitHub and project.count("/") > 1):
                raise ConfigError(f"{project} is no project on {known.url}. Correct the remote.")
            api = known.api or kind.usual_api(known.url)
            return kind(api, project, _token(known, git_password))
    raise ConfigError(
        f"Cannot open a pull request on {origin or host}: no forge is known there, and a token "
        "goes to no other place. If it is yours, list it under [[forges]] with its url and kind."
    )


def _parts(remote_url: str) -> tuple[str | None, str, str]:
    """The origin (None for SSH), the host and the path. No error quotes the URL's user name."""
    problem = "it is not an https or ssh address whose path is a plain OWNER/NAME"
    if found := (_URL if "://" in remote_url else _SCP).fullmatch(remote_url):
        path = found["path"].removesuffix("/").removesuffix(".git")
        try:
            is_web = found["scheme"].startswith("http")
            origin = web_address(f"{found['scheme']}://{found['host']}") if is_web else None
            if _PATH.fullmatch(path) and not {".", ".."} & set(path.split("/")):
                return origin, Target.parse(found["host"], 22).host, path
        except ValueError as error:
            problem = str(error)
    raise ConfigError(f"Cannot open a pull request for this remote: {problem}. Correct its URL.")


def _project(known: ForgeSettings, origin: str | None, host: str, path: str) -> str | None:
    if origin:
        whole, start = f"{origin}/{path}", f"{known.url}/"
        return whole.removeprefix(start) if whole.startswith(start) else None
    # SSH has a port of its own, and no prefix in its path. The two aliases serve it on port 443.
    own = Target.parse(urlsplit(known.url).netloc, 443).host
    return path if host in (own, f"ssh.{own}", f"altssh.{own}") else None


def _public(kind: str) -> ForgeSettings:
    return ForgeSettings.model_validate({"kind": kind, "url": _KINDS[kind].PUBLIC})


def _home(kind: str) -> ForgeSettings | None:
    """The one forge that this kind's token variables belong to: the CI job's, if this is one."""
    url, api = (os.environ.get(name) or None for name in _KINDS[kind].JOB_VARIABLES)
    if not url:
        return _public(kind)
    try:
        return ForgeSettings.model_validate({"kind": kind, "url": url, "api": api})
    except ValidationError:
        return None  # such as one on plain http, which must not stop a push to another forge


def _token(known: ForgeSettings, git_password: Callable[[], str | None]) -> str:
    if known.credential:
        setting = f"The credential of {known.url} in [[forges]]"
        return anyio.run(Credential(known.credential, setting, lambda secret: None).value)
    home = _home(known.kind)
    names = _KINDS[known.kind].TOKEN_VARIABLES if home and home.url == known.url else ()
    name = next((name for name in names if os.environ.get(name, "").strip()), None)
    token = (os.environ[name] if name else git_password() or "").strip()
    if not token:
        mend = f"Set {' or '.join(names)}" if names else "Give it a credential under [[forges]]"
        raise ConfigError(
            f"Cannot open a pull request on {known.url}: there is no token for it. "
            f"{mend}, or store one with git's credential helper."
        )
    if not (token.isascii() and token.isprintable()):
        where = name or "git's credential helper"
        raise ConfigError(
            f"The token in {where} is not one line of ASCII. Put only the token there."
        )
    return token
