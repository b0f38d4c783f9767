"""Adds a host's credential to its requests, and keeps that host's credentials out of its replies.

A reply can be searched only if it comes whole and uncompressed. So the request is stripped of all
that asks otherwise, and a reply that is otherwise anyway is refused.
"""

import base64
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from urllib.parse import quote

from orchestrator.config.hosts import HostPattern
from orchestrator.config.network import HostCredential, NetworkRule
from orchestrator.egress.credentials import Credential
from orchestrator.egress.http import Headers
from orchestrator.errors import ConfigError
from orchestrator.proxy.refusal import Refusal

log = logging.getLogger(__name__)

MIN_ENCODED = 8  # a shorter piece of base64 would turn up in honest data

# As suffixes, which also catches If-Range, x-ms-range, grpc-accept-encoding and the like.
_RESHAPES_REPLY = (b"range", b"accept-encoding", b"accept-charset")
# A session cookie is as good as the credential that earned it.
_DROPPED_FROM_REPLY = (b"set-cookie", b"accept-ranges")


def header_value(settings: HostCredential, secret: str) -> str:
    if settings.username is not None:
        return "Basic " + base64.b64encode(f"{settings.username}:{secret}".encode()).decode()
    usual = "Bearer {}" if settings.header.lower() == "authorization" else "{}"
    return (settings.template or usual).replace("{}", secret)


def spellings(secret: str) -> set[bytes]:
    """The secret, and how it looks in a URL, in JSON and in base64 wherever it starts."""
    escaped = json.dumps(secret)[1:-1]
    texts = {secret, quote(secret), quote(secret, safe=""), escaped, escaped.replace("/", "\\/")}
    found = {text.encode() for text in texts}
    for before in range(3):
        # Only the characters that depend on the secret alone, and not on its neighbours.
        start, end = -(-before * 8 // 6), (before + len(secret)) * 8 // 6
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            if end - start >= MIN_ENCODED:
                found.add(encode(bytes(before) + secret.encode())[start:end])
    return found


@dataclass(frozen=True)
class Injection:
    """What happens to one exchange. With no secrets, nothing does."""

    secrets: frozenset[bytes] = frozenset()
    header: tuple[bytes, bytes] | None = None
    credential: Credential | None = None

    def request_headers(self, headers: Headers) -> Headers:
        if not self.secrets:
            return headers
        kept = [
            (name, value)
            for name, value in headers
            if name == b"content-range" or not name.replace(b"_", b"-").endswith(_RESHAPES_REPLY)
        ]
        if self.header:
            kept = [*(pair for pair in kept if pair[0] != self.header[0]), self.header]
        return [*kept, (b"accept-encoding", b"identity")]

    def check_reply(self, status: int, headers: Headers) -> Refusal | None:
        encodings = {value.lower() for name, value in headers if name == b"content-encoding"}
        if self.secrets and (status == 206 or encodings - {b"identity"}):
            reason = "the reply is compressed or partial, so it could hide the host's credential"
            return Refusal(reason, status=502)
        return None

    def reply_headers(self, headers: Headers) -> Headers:
        return [pair for pair in headers if not (self.secrets and pair[0] in _DROPPED_FROM_REPLY)]


class Keyring:
    """The credentials of one run's rules."""

    def __init__(self, rules: Sequence[NetworkRule], conceal: Callable[[str], None]) -> None:
        self._by_host: dict[str, list[tuple[int, HostCredential, Credential]]] = {}
        self._reported: set[str] = set()
        for index, rule in enumerate(rules):
            if settings := rule.credential:
                credential = Credential(settings, f"network.rules[{index}].credential", conceal)
                host = HostPattern.parse(rule.host).host
                self._by_host.setdefault(host, []).append((index, settings, credential))

    async def injection(self, host: str, rule: int | None) -> Injection:
        """For a request that `rule` allowed. All the host's secrets are masked, not only that
        rule's: a server can store one under one path and serve it under another.
        """
        secrets: set[bytes] = set()
        header = sent = None
        for index, settings, credential in self._by_host.get(host, []):
            secret = await self._value(credential, host)
            secrets.update(*map(spellings, credential.used))
            if index == rule:
                header = (settings.header.lower().encode(), header_value(settings, secret).encode())
                secrets.add(header[1])
                sent = credential
        return Injection(frozenset(secrets), header, sent)

    async def _value(self, credential: Credential, host: str) -> str:
        try:
            return await credential.value()
        except ConfigError as error:  # it names files and programs on the host: not for the agent
            if host not in self._reported:
                self._reported.add(host)
                log.warning("%s", error)
            reason = f"the host could not fetch its credential for {host}"
            raise Refusal(reason, str(error), status=502) from None
