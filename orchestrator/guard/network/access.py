"""Decides what may be reached. Whatever the configuration does not name is refused.

A host that any rule covers is judged by the rules alone, on every port, so no entry in `allow`
opens a way round them.
"""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import ip_address, ip_network
from urllib.parse import unquote

from orchestrator.config.hosts import (
    WEB_PORTS,
    Address,
    HostPattern,
    Target,
    address_of,
    host_of,
    patterns_for,
)
from orchestrator.config.network import Network, NetworkRule
from orchestrator.config.spelling import warn
from orchestrator.guard.network import paths
from orchestrator.guard.network.addresses import non_public_kind
from orchestrator.guard.network.request import Request
from orchestrator.proxy.doubts import doubts
from orchestrator.proxy.refusal import NO_MEND, NotListed, Refusal

Rules = list[tuple[int, NetworkRule]]
"""Each with its place in `network.rules`."""

PROVIDER_HOST = "api.anthropic.com"
_LOOPBACK = (ip_address("127.0.0.1"), ip_address("::1"))


@dataclass(frozen=True)
class Grant:
    reason: str
    inspect: bool = False
    """The proxy must read each request, so TLS ends on the host."""
    rule: int | None = None
    """The place in `network.rules` of the rule that allowed a request."""


class Access:
    """The `[network]` section, ready to be asked."""

    def __init__(self, network: Network) -> None:
        self._private = [ip_network(text) for text in network.allow_private]
        self._fixed = {name: ip_address(text) for name, text in network.addresses.items()}
        self._models: set[Target] = set()
        self._allow: dict[tuple[str, int], str] = {}
        self._rules: dict[str, dict[int, Rules]] = {}  # by the pattern's host, then by port
        self._off = network.mode != "proxy"
        if self._off:
            return
        for doubt in doubts(network):
            warn(doubt)
        for text in network.allow:
            pattern = HostPattern.parse(text)
            self._allow |= {(pattern.host, port): text for port in pattern.ports}
        for index, rule in enumerate(network.rules):
            pattern = HostPattern.parse(rule.host)
            by_port = self._rules.setdefault(pattern.host, {})
            for port in pattern.ports:
                by_port.setdefault(port, []).append((index, rule))

    def reserve(self, model: Target) -> None:
        """Treat this as the model API, which only a rule with its exact name can open."""
        ports = WEB_PORTS if model.port in WEB_PORTS else [model.port]
        self._models.update(Target(model.host, port) for port in ports)

    def connection(self, target: Target) -> Grant | Refusal:
        """Whether anything at all may be sent to this host and port."""
        rules = self._rules_for(target)
        if target.port in rules:
            return Grant("the host has network.rules", inspect=True)
        if self._is_model(target):
            return Refusal(
                f"{target} is the model API, which is reached only through the gateway",
                f"{_rule_line(target)} (requests then bypass the gateway and its spend caps)",
            )
        if rules:
            return Refusal(f"the rules for {target.host} do not name this port", _rule_line(target))
        if ruled := self._ruled_alias(target):
            return Refusal(f"{target} is {ruled}, which has rules; use that name")
        for host in patterns_for(target.host):
            if entry := self._allow.get((host, target.port)):
                return Grant(f"network.allow has {entry}")
        address = address_of(target.host)
        kind = non_public_kind(address) if address else None
        named = f"{target}, a {kind} address," if kind else target
        if self._off:
            return NotListed(f"the network is off, so {named} is out of reach", allow_flag(target))
        return NotListed(f"{named} is not in network.allow", allow_flag(target))

    def request(self, request: Request) -> Grant | Refusal:
        """Whether this request may be sent, and under which rule."""
        target = request.origin.target
        verdict = self.connection(target)
        if isinstance(verdict, Refusal) or not verdict.inspect:
            return verdict
        if request.has_body and request.method in ("GET", "HEAD"):
            # A server that ignores such a body goes on to read it as a request of its own.
            return Refusal(f"a {request.method} to a host with rules must not have a body")
        if request.websocket:
            return Refusal("a host with rules takes no WebSocket, since rules cannot judge one")
        for index, rule in self._rules_for(target)[target.port]:
            if not _fits(rule, request):
                continue
            if rule.credential and not (request.origin.tls or rule.credential.plain_http):
                return Refusal(
                    f"the credential for {target.host} is not sent over plain HTTP; use https://",
                    f"plain_http = true in network.rules[{index}].credential",
                )
            return Grant(f"network.rules[{index}] matches", inspect=True, rule=index)
        if flaw := paths.ambiguity(request.path):
            return Refusal(f"the path has {flaw}, so no rule for {target.host} can match it")
        return Refusal(
            f"no rule for {target.host} allows this method and path", _rule_line(target, request)
        )

    def spells_out(self, target: Target) -> bool:
        """Whether the user wrote this very name. Under a wildcard, the container chose it."""
        return (target.host, target.port) in self._allow or target.host in self._rules

    def named_addresses(self, host: str) -> list[Address]:
        """The addresses that the configuration itself means by an allowed host, if it does."""
        if address := address_of(host) or self._fixed.get(host):
            return [address]
        return list(_LOOPBACK) if host == "localhost" else []

    def resolved_addresses(self, host: str, answers: Sequence[Address]) -> list[Address] | Refusal:
        """Those of the resolver's answers, of which there is at least one, that may be dialled."""
        usable = [
            address
            for address in answers
            if not non_public_kind(address) or any(address in named for named in self._private)
        ]
        return usable or Refusal(
            f"{host} resolves to a {non_public_kind(answers[0])} address",
            f'network.allow_private = ["{answers[0]}"]',
        )

    def _rules_for(self, target: Target) -> dict[int, Rules]:
        """By port, those of the narrowest pattern only: a wider one must not undo them."""
        hosts = [target.host] if self._is_model(target) else patterns_for(target.host)
        return next((self._rules[host] for host in hosts if host in self._rules), {})

    def _is_model(self, target: Target) -> bool:
        return target.host == PROVIDER_HOST or any(
            model.port == target.port and self._spellings(model.host) & self._spellings(target.host)
            for model in self._models
        )

    def _ruled_alias(self, target: Target) -> str | None:
        """The host with rules that the configuration itself puts at this bare address, if any."""
        if not (target.host == "localhost" or address_of(target.host)):
            return None
        spellings = self._spellings(target.host)
        for host in [*spellings, "localhost", *self._fixed]:
            if target.port in self._rules.get(host, {}) and spellings & self._spellings(host):
                return host
        return None

    def _spellings(self, host: str) -> set[str]:
        return {host, *map(host_of, self.named_addresses(host))}


def allow_flag(target: Target) -> str:
    return f"--allow-host {shlex.quote(_pattern(target))}"


def _fits(rule: NetworkRule, request: Request) -> bool:
    if rule.methods is not None and request.method not in rule.methods:
        return False
    return rule.paths is None or any(
        paths.matches(pattern, request.path, request.query) for pattern in rule.paths
    )


def _pattern(target: Target) -> str:
    return target.host if target.port in WEB_PORTS else str(target)


def _rule_line(target: Target, request: Request | None = None) -> str:
    """The narrowest rule that allows it, as TOML."""
    fields = f'host = "{_pattern(target)}"'
    if request:
        path = unquote(request.path)
        if not request.method.isalpha() or not request.method.isupper():
            return NO_MEND
        # The container chose this path, so it must not slip a wildcard into our advice.
        if "*" in path or "%" in path or not path.isprintable():
            path = "/..."
        fields += (
            f', methods = ["{request.method}"], paths = [{json.dumps(path, ensure_ascii=False)}]'
        )
    return f"{{ {fields} }} in network.rules"
