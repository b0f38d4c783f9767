"""Fetches the credentials of one run's rules, and knows how each may look in a reply."""

import base64
import json
import logging
from collections.abc import Callable, Iterable
from urllib.parse import quote

from orchestrator.config.hosts import HostPattern
from orchestrator.config.network import HostCredential, Network
from orchestrator.egress.credentials import Credential
from orchestrator.errors import ConfigError
from orchestrator.guard.network.destinations import named_rules
from orchestrator.guard.network.injection import Injection, inject
from orchestrator.guard.verdict import Denied, Verdict

log = logging.getLogger(__name__)

NO_CREDENTIAL = "no credential"
MIN_ENCODED = 8  # a shorter piece of base64 would turn up in honest data


def spellings(secrets: Iterable[str]) -> frozenset[bytes]:
    """Each secret, and how it looks in a URL, in JSON and in base64 wherever it starts."""
    found: set[bytes] = set()
    for secret in secrets:
        escaped = json.dumps(secret)[1:-1]
        texts = secret, quote(secret), quote(secret, safe=""), escaped, escaped.replace("/", "\\/")
        found.update(text.encode() for text in texts)
        for before in range(3):
            # Only the characters that depend on the secret alone, and not on its neighbours.
            start, end = -(-before * 8 // 6), (before + len(secret)) * 8 // 6
            for encode in (base64.b64encode, base64.urlsafe_b64encode):
                if end - start >= MIN_ENCODED:
                    found.add(encode(bytes(before) + secret.encode())[start:end])
    return frozenset(found)


class Keyring:
    def __init__(self, network: Network, conceal: Callable[[str], None]) -> None:
        self._by_rule: dict[str, Credential] = {}
        self._by_host: dict[str, dict[str, HostCredential]] = {}
        self._reported: set[str] = set()
        for name, rule in named_rules(network).items():
            if settings := rule.credential:
                self._by_rule[name] = Credential(settings, f"{name}.credential", conceal)
                self._by_host.setdefault(HostPattern.parse(rule.host).host, {})[name] = settings

    async def injection(self, host: str, verdict: Verdict) -> Injection:
        """For an allowed request. All the host's secrets are masked, not only its rule's: a server
        can store one under one path and serve it under another.
        """
        own = self._by_host.get(host, {})
        try:
            values = {rule: (own[rule], await self._by_rule[rule].value()) for rule in own}
        except ConfigError as error:  # it names files and programs on the host: not for the agent
            if host not in self._reported:
                self._reported.add(host)
                log.warning("%s", error)
            reason = f"the host could not fetch its credential for {host}"
            raise Denied(reason, NO_CREDENTIAL, str(error)) from None
        used = [secret for rule in own for secret in self._by_rule[rule].used]
        return inject(verdict, values, spellings(used))

    def rejected(self, rule: str) -> None:
        """The server answered 401 to a request that this rule allowed."""
        if credential := self._by_rule.get(rule):
            credential.rejected()
