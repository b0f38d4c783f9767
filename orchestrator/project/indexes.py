"""Lets a set-up step reach the host's package indexes. A credential is named, never copied."""

import re
import shlex
import shutil
import sys
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote, urlsplit

from orchestrator.config.hosts import HostPattern, address_of
from orchestrator.errors import ConfigError
from orchestrator.project.host_settings import READERS, Index, own_part

_SETTING = {
    "pip": "PIP_INDEX_URL",
    "npm": "npm_config_registry",
    "go": "GOPROXY",
    "cargo": "a mirror in ~/.cargo/config.toml (or run `cargo fetch` once)",
}
# Some indexes take their token in the path, where no rule can add it.
_TOKEN = re.compile(r"/(?=[^/]*\d)[A-Za-z0-9]{16,}(/|$)|/auth/")


@dataclass
class Access:
    """What a step needs to install from the indexes of some ecosystems."""

    allow: list[str] = field(default_factory=list)
    rules: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    commands: list[str] = field(default_factory=list)
    """To run first, for the settings that no variable can carry."""
    scopes: dict[str, str] = field(default_factory=dict)
    """The npm scopes that have a registry of their own."""
    warnings: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)


def find(*ecosystems: str, wary: bool = False) -> Access:
    """For any of "pip", "npm", "go" and "cargo". Be `wary` for a step that nobody will read."""
    found = Access()
    hosts: list[str] = []
    for ecosystem in dict.fromkeys(ecosystems):
        indexes = _usable(ecosystem, found.warnings)
        indexes = [_narrowed(index, found.warnings) for index in indexes] if wary else indexes
        hosts += [_host(url) for i in indexes for url in (i.url, i.downloads) if url]
        found.rules += [_rule(ecosystem, index) for index in indexes if index.login]
        _point_at(ecosystem, indexes, found)
        for index in indexes:
            _advise(index, found)
    # The first match applies, and a host with rules is judged by them alone, on every port.
    found.rules.sort(key=lambda rule: -len(rule.get("paths", [""])[0]))
    ruled = {HostPattern.parse(rule["host"]).host for rule in found.rules}
    for host in dict.fromkeys(hosts):
        if HostPattern.parse(host).host not in ruled:
            found.allow.append(host)
        elif not any(rule["host"] == host and "paths" not in rule for rule in found.rules):
            found.rules.append(read_only(host))
    return found


def read_only(host: str) -> dict[str, Any]:
    return {"host": host, "methods": ["GET", "HEAD"]}


def secret(ecosystem: str, url: str) -> str:
    """The credential that the host's settings hold now for exactly this index."""
    for index in _usable(ecosystem, []):
        if index.url == url and index.login and index.login.secret:
            return index.login.secret
    raise ConfigError(
        f"The host's {ecosystem} settings hold no credential for {url}. "
        "Log in to it, or write the config again with `orchestrator init --workspace`."
    )


def _usable(ecosystem: str, warnings: list[str]) -> list[Index]:
    try:
        indexes = READERS[ecosystem]()
        remote = [index for index in indexes if index.url.startswith(("http://", "https://"))]
        for url in (url for index in remote for url in (index.url, index.downloads) if url):
            _host(url)
    except ValueError:  # whose text could quote a password
        warnings.append(f"The host's {ecosystem} settings are malformed. Mend them.")
        indexes = remote = []
    if len(remote) < len(indexes):
        warnings.append(
            f"The host's {ecosystem} settings name an index that is not on HTTP. It is left out."
        )
    for index in [index for index in remote if _TOKEN.search(urlsplit(index.url).path)]:
        remote.remove(index)
        warnings.append(
            f"The index at {_host(index.url)} seems to have a token in its path, which a sandbox "
            "could read. It is left out: give the token as a password, or write the step by hand."
        )
    if all(index.scope for index in remote):
        warnings.append(
            f"Found no {ecosystem} index on this host. Set {_SETTING[ecosystem]} and start again."
        )
    return remote


def _narrowed(index: Index, warnings: list[str]) -> Index:
    """A token for a whole host goes to the index's own part of it, and an empty one nowhere."""
    if index.login and index.login.secret:
        return replace(index, login=replace(index.login, path=own_part(index.url)))
    if index.login:
        warnings.append(f"The token for {_host(index.url)} is empty, so none is sent.")
    return replace(index, login=None)


def _host(url: str) -> str:
    pattern = HostPattern.parse(urlsplit(url).netloc)
    if not pattern.exact:
        raise ValueError("an index is one host")
    return str(pattern)


def _rule(ecosystem: str, index: Index) -> dict[str, Any]:
    assert index.login
    ours = (
        ["orchestrator"]
        if shutil.which("orchestrator")
        else [sys.executable, "-Im", "orchestrator"]
    )
    credential: dict[str, Any] = (
        {"env": index.login.variable}
        if index.login.variable
        else {"command": [*ours, "index-credential", ecosystem, index.url]}
    )
    if index.login.template != "Bearer {}":
        credential["template"] = index.login.template
    if index.url.startswith("http:"):
        credential["plain_http"] = True
    paths = {"paths": [f"{unquote(index.login.path)}*"]} if index.login.path != "/" else {}
    return read_only(_host(index.url)) | paths | {"credential": credential}


def _point_at(ecosystem: str, indexes: list[Index], found: Access) -> None:
    urls = [index.url for index in indexes if not index.scope]
    plain = " ".join(dict.fromkeys(_host(url) for url in urls if url.startswith("http:")))
    variables: dict[str, str] = {}
    if ecosystem == "pip" and urls:
        variables = {
            "PIP_INDEX_URL": "" if indexes[0].default else urls[0],
            "PIP_EXTRA_INDEX_URL": " ".join(urls[1:]),
            "PIP_TRUSTED_HOST": plain,
        }
    elif ecosystem == "npm":
        variables = {"npm_config_registry": "".join(urls)}
        found.scopes = {index.scope: index.url for index in indexes if index.scope}
        lines = [shlex.quote(f"{scope}:registry={url}") for scope, url in found.scopes.items()]
        found.commands += [f"echo {line} >> ~/.npmrc" for line in lines]
    elif ecosystem == "go" and urls:
        # go.sum still vouches for each module. The checksum database would be one more host.
        variables = {"GOPROXY": ",".join(urls), "GOSUMDB": "off"}
    elif ecosystem == "cargo" and urls and not indexes[0].default:
        lines = [
            'source.crates-io.replace-with = "host"',
            f'source.host.registry = "sparse+{urls[0]}"',
        ]
        found.commands += [
            "mkdir -p ~/.cargo",
            f"printf '%s\\n' {shlex.join(lines)} > ~/.cargo/config.toml",
        ]
    found.variables |= {name: value for name, value in variables.items() if value}


def _advise(index: Index, found: Access) -> None:
    name = HostPattern.parse(_host(index.url)).host
    local = name == "localhost" or address_of(name)
    if index.login and index.login.path != "/":
        found.hints.append(f"If downloads from {name} get 401, widen the `paths` of its rule.")
    if index.login and index.url.startswith("http:"):
        found.warnings.append(
            f"The credential for {name} goes unencrypted, as it does on the host."
        )
    if not (index.default or local):
        found.hints.append(f"If {name} has a private address, list that in network.allow_private.")
    if not (index.default or index.downloads or local):
        found.hints.append(
            'If files come from a second host, the run says "Blocked HOST": allow it.'
        )
