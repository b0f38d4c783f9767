"""Decides which credential goes with a request, and which replies from its host may come in.

A reply can be searched for secrets only if it comes whole and uncompressed. So the request is
stripped of all that asks otherwise, and a reply that is otherwise anyway is refused.
"""

import base64
from collections.abc import Mapping
from dataclasses import dataclass

from orchestrator.config.network import HostCredential
from orchestrator.guard.network.request import Headers
from orchestrator.guard.verdict import Denied, Verdict

UNSEARCHABLE = "unsearchable"

# As suffixes, which also catches If-Range, x-ms-range, grpc-accept-encoding and the like.
_RESHAPES_REPLY = (b"range", b"accept-encoding", b"accept-charset")
# A session cookie is as good as the credential that earned it.
_DROPPED_FROM_REPLY = (b"set-cookie", b"accept-ranges")


@dataclass(frozen=True, repr=False)
class Injection:
    """What happens to one exchange. With no secrets, nothing does."""

    secrets: frozenset[bytes] = frozenset()
    header: tuple[bytes, bytes] | None = None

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

    def reply_headers(self, status: int, headers: Headers) -> Headers:
        """Raises Denied if the reply must be withheld."""
        if not self.secrets:
            return headers
        encodings = {value.lower() for name, value in headers if name == b"content-encoding"}
        if status == 206 or encodings - {b"identity"}:
            reason = "the reply is compressed or partial, so it could hide the host's credential"
            raise Denied(reason, UNSEARCHABLE)
        return [pair for pair in headers if pair[0] not in _DROPPED_FROM_REPLY]


def inject(
    verdict: Verdict, values: Mapping[str, tuple[HostCredential, str]], secrets: frozenset[bytes]
) -> Injection:
    """Of a host's credentials, by rule, only that of the rule that allowed the request is sent."""
    if not (verdict.allowed and verdict.by in values):
        return Injection(secrets)
    settings, secret = values[verdict.by]
    name = settings.header.lower()
    template = settings.template or ("Bearer {}" if name == "authorization" else "{}")
    value = template.replace("{}", secret).encode()
    if settings.username is not None:
        value = b"Basic " + base64.b64encode(f"{settings.username}:{secret}".encode())
    return Injection(secrets | {value}, (name.encode(), value))
