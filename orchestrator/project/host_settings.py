"""Finds the package indexes that the host's own tools use, and their credentials.

Nothing here looks at the workspace or the current folder, dials, or knows an index by name.
"""

import base64
import json
import netrc
import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

# Only pip knows how its files, sections and variables rank, and where its default index keeps
# downloads. An environment without pip still has the copy that `venv` installs from.
_ASK_PIP = """
import glob, json, sys, sysconfig
bundled = sysconfig.get_path("stdlib") + "/ensurepip/_bundled"
sys.path += glob.glob((sysconfig.get_config_var("WHEEL_PKG_DIR") or bundled) + "/pip-*.whl")
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI
found = create_command("install").parse_args([])[0]
urls = [] if found.no_index else [found.index_url, *found.extra_index_urls]
print(json.dumps([urls, PyPI.netloc, PyPI.file_storage_domain]))
"""
_STAY_OFFLINE = {"npm_config_update_notifier": "false", "GOTOOLCHAIN": "local"}
_NPM_VARIABLE = re.compile(r"\$\{(\w+)\??\}")


@dataclass(frozen=True)
class Login:
    """What goes in the Authorization header."""

    template: str
    secret: str = field(repr=False)
    variable: str | None = None
    """The host's variable that holds the whole secret, if the settings name one."""
    path: str = "/"
    """The part of the index's host that it is for."""


@dataclass(frozen=True)
class Index:
    url: str
    """Without a user, a password or a query."""
    login: Login | None = None
    scope: str | None = None
    """The npm scope that it serves."""
    downloads: str | None = None
    """A URL on the second host that has its files, where that is known."""
    default: bool = False
    """Whether it is the tool's own choice, which the tool in a sandbox will make too."""


def _pip() -> list[Index]:
    answer = _ask(sys.executable, "-I", "-c", _ASK_PIP).rpartition("\n")[2]
    urls, public, files = json.loads(answer or '[[], "", ""]')
    return [
        Index(_bare(url), _login(url), downloads=f"https://{files}", default=True)
        if urlsplit(url).hostname == public
        else Index(_bare(url), _login(url))
        for url in urls
    ]


def _npm() -> list[Index]:
    # npm will not print a token, so its files are read here.
    overrides = {
        name[11:] if name[11:12] == "/" else name[11:].lower(): value
        for name, value in os.environ.items()
        if name.lower().startswith("npm_config_") and value
    }
    shared = overrides.get("globalconfig") or _ask("npm", "config", "get", "globalconfig")
    settings = _npmrc(shared) | _npmrc(overrides.get("userconfig", "~/.npmrc")) | overrides
    main = _expanded(settings.get("registry", ""))
    url = main or _ask("npm", "config", "get", "registry")
    found = [Index(_bare(url), _npm_login(url, settings, ""), default=not main)] if url else []
    for key, value in settings.items():
        if scope := re.fullmatch(r"(@[\w.-]+):registry", key):
            url = _expanded(value)
            found.append(Index(_bare(url), _npm_login(url, settings), scope[1]))
    return found


def _npmrc(path: str) -> dict[str, str]:
    lines = re.findall(r"(?m)^[ \t]*([^\s#;=]+)[ \t]*=(.*)", _text(path))
    return {key: re.split(r"[#;]", value)[0].strip() for key, value in lines} | {
        key: quoted[2]
        for key, value in lines
        if (quoted := re.match(r"""\s*(["'])(.*)\1""", value))
    }


def _expanded(value: str) -> str:
    return _NPM_VARIABLE.sub(lambda found: os.environ.get(found[1], ""), value)


def _npm_login(url: str, settings: dict[str, str], *more: str) -> Login | None:
    """From the keys that start with the longest part of the URL, or else with one of `more`."""
    parts = urlsplit(_bare(url))
    names = parts.path.rstrip("/").split("/")
    paths = ["/".join(names[:length]) for length in range(len(names), 0, -1)]
    starts = [(f"//{parts.netloc}{path}{end}", path) for path in paths for end in ("/:", ":")]
    for start, path in [*starts, *((start, paths[0]) for start in more)]:
        for key, template in (("_authToken", "Bearer {}"), ("_auth", "Basic {}")):
            if value := settings.get(start + key):
                whole = _NPM_VARIABLE.fullmatch(value)
                return Login(template, _expanded(value), whole[1] if whole else None, f"{path}/")
        user, password = (_expanded(settings.get(start + k, "")) for k in ("username", "_password"))
        if user and password:
            return _basic(user, base64.b64decode(password + "==").decode(), f"{path}/")
    return _login(url) if urlsplit(url).username else None


def _go() -> list[Index]:
    proxies = os.environ.get("GOPROXY") or _ask("go", "env", "GOPROXY")
    urls = [each.strip() for each in re.split("[,|]", proxies)]
    urls = [url if "://" in url else f"https://{url}" for url in urls if re.search("[.:]", url)]
    return [Index(_bare(url), _login(url)) for url in urls]


def _cargo() -> list[Index]:
    home = Path(os.environ.get("CARGO_HOME") or "~/.cargo").expanduser()
    settings = tomllib.loads(_text(home / "config") or _text(home / "config.toml"))
    sources = settings.get("registries", {}) | settings.get("source", {})
    name = sources.get("crates-io", {}).get("replace-with")
    mirror = sources.get(name, {})
    url = (mirror.get("registry") or mirror.get("index") or "").removeprefix("sparse+")
    # Cargo cannot be asked for its default, but names its cache of each index after the host.
    downloads = {
        file.parent.name.rpartition("-")[0]: json.loads(_text(file)).get("dl")
        for file in sorted(home.glob("registry/index/*/config.json"))
        if home.is_absolute()
    }
    if not url:
        public = [host for host in downloads if host.startswith("index.")]
        return [Index(f"https://{h}/", downloads=downloads[h], default=True) for h in public[:1]]
    variable = f"CARGO_REGISTRIES_{name.upper().replace('-', '_')}_TOKEN"
    saved = tomllib.loads(_text(home / "credentials.toml")).get("registries", {}).get(name, mirror)
    token = os.environ.get(variable) or saved.get("token")
    login = Login("{}", token, path=own_part(url)) if token else _login(url)
    return [Index(_bare(url), login, downloads=downloads.get(urlsplit(url).hostname or ""))]


READERS: dict[str, Callable[[], list[Index]]] = {
    "pip": _pip,
    "npm": _npm,
    "go": _go,
    "cargo": _cargo,
}
"""Each gives the main index first. It raises ValueError if the settings are malformed."""


def _login(url: str) -> Login | None:
    """From the URL itself, or else from .netrc."""
    parts = urlsplit(url)
    user, password = unquote(parts.username or ""), unquote(parts.password or "")
    if not password:
        with suppress(OSError, netrc.NetrcParseError):
            file = os.path.expanduser(os.environ.get("NETRC") or "~/.netrc")
            # Its `default` entry is not taken: that password would go to a public index too.
            saved = netrc.netrc(os.path.join("/", file)).hosts.get(parts.hostname or "")
            if saved and user in ("", saved[0]):
                user, _, password = saved
    return _basic(user, password, own_part(url)) if user or password else None


def own_part(url: str) -> str:
    """The rest of an index's host may be a git server, where the same token opens far more."""
    return re.sub(r"/(\+?simple|index)$", "", urlsplit(url).path.rstrip("/")) + "/"


def _basic(user: str, password: str, path: str) -> Login:
    # The user's name is part of the secret: some indexes take their token there.
    return Login("Basic {}", base64.b64encode(f"{user}:{password}".encode()).decode(), path=path)


def _bare(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()


def _text(path: str | Path) -> str:
    with suppress(OSError):
        return Path("/", os.path.expanduser(path)).read_text("utf-8-sig")
    return ""


def _ask(*command: str) -> str:
    """What a tool prints, or nothing if it is missing or fails."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command,
            cwd="/",
            env=os.environ | _STAY_OFFLINE,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=30,
            check=True,
        ).stdout.strip()
    return ""
