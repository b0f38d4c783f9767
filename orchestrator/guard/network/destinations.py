"""Decides what may be reached, and at which addresses. What the settings do not name is refused.

A host that any rule covers is judged by the rules alone, on every port, so no entry in `allow`
opens a way round them. No reason quotes a query or a header.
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
from orchestrator.guard.network import paths
from orchestrator.guard.network.addresses import non_public_kind
from orchestrator.guard.network.request import Origin, ProxyRequest
from orchestrator.guard.verdict import Denied, Verdict

PROVIDER_HOST = "api.anthropic.com"
BY_RULES = "network.rules"  # allows a connection only for its requests to be judged one by one
NOT_LISTED = "not listed"  # its mend is `--allow-host`, the only one that the agent may see
MAX_ATTEMPTS = 4
ALLOW_FLAG = "--allow-host {}"

_LOOPBACK = [ip_address("127.0.0.1"), ip_address("::1")]


@dataclass(frozen=True)
class DialPlan:
    origin: Origin
    addresses: list[Address]
    """All checked. Empty only when the host's own proxy is trusted with the name."""
    url_host: str | None
    """What the host's own proxy may be asked for in a plain request, if anything."""


class Destinations:
    """The `[network]` section, ready to be asked."""

    def __init__(self, network: Network, allow_by: str = ALLOW_FLAG) -> None:
        """`allow_by` is the advice on a host that is not listed, with {} for it."""
        self._network, self._allow_by = network, allow_by
        self._private = [ip_network(text) for text in network.allow_private]
        self._fixed = {name: ip_address(text) for name, text in network.addresses.items()}
        self._models: set[Target] = set()
        self._allow: dict[tuple[str, int], str] = {}
        self._rules: dict[str, dict[int, dict[str, NetworkRule]]] = {}  # by host, port and name
        if network.mode != "proxy":
            return
        for text in network.allow:
            pattern = HostPattern.parse(text)
            self._allow |= {(pattern.host, port): text for port in pattern.ports}
        for name, rule in named_rules(network).items():
            pattern = HostPattern.parse(rule.host)
            for port in pattern.ports:
                self._rules.setdefault(pattern.host, {}).setdefault(port, {})[name] = rule

    def reserve(self, model: Target) -> None:
        """Treat this as the model API, which only a rule with its exact name can open."""
        ports = WEB_PORTS if model.port in WEB_PORTS else [model.port]
        self._models.update(Target(model.host, port) for port in ports)

    def connection(self, target: Target) -> Verdict:
        """Whether anything at all may be sent to this host and port."""
        rules = self._rules_for(target)
        if target.port in rules:
            return Verdict("allow", "the host has network.rules", BY_RULES)
        if self._is_model(target):
            return _deny(
                f"{target} is the model API, which is reached only through the gateway",
                f"{_rule_line(target)} (requests then bypass the gateway and its spend caps)",
            )
        if rules:
            return _deny(f"the rules for {target.host} do not name this port", _rule_line(target))
        if ruled := self._ruled_alias(target):
            return _deny(f"{target} is {ruled}, which has rules; use that name")
        for host in patterns_for(target.host):
            if entry := self._allow.get((host, target.port)):
                return Verdict("allow", f"network.allow has {entry}", "network.allow")
        kind = (address := address_of(target.host)) and non_public_kind(address)
        named = f"{target}, a {kind} address," if kind else target
        reason = f"{named} is not in network.allow"
        if self._network.mode != "proxy":
            reason = f"the network is off, so {named} is out of reach"
        return Verdict("deny", reason, NOT_LISTED, self._how_to_allow(target))

    def may_ask(self, target: Target, refusal: Verdict) -> bool:
        """Whether a person's yes may stand in for an entry in `allow`.

        Only for a name: nobody can judge an address at a glance, and one that is written out is
        dialled with no check.
        """
        unlisted = refusal.by == NOT_LISTED and self._network.mode == "proxy"
        return unlisted and target.host != "localhost" and not address_of(target.host)

    def forward(self, target: Target) -> Verdict:
        """For a place that `network.forwards` names. Its bytes must not be a way round a guard."""
        if self._is_model(target):
            return _deny(f"{target} is the model API, which is reached only through the gateway")
        if target.port in self._rules_for(target) or self._ruled_alias(target):
            return _deny(f"{target} has network.rules, which cannot judge plain TCP")
        return Verdict("allow", f"network.forwards has {target}", "network.forwards")

    def request(self, request: ProxyRequest) -> Verdict:
        """Whether this request may be sent. If a rule allows it, `by` is that rule's name."""
        target = request.origin.target
        if not request.names_one_host():
            return _deny(f"the Host header names another host than {target}")
        if (verdict := self.connection(target)).by != BY_RULES:
            return verdict
        if request.only_reads and request.length != 0:
            # A server that ignores such a body goes on to read it as a request of its own.
            return _deny(f"a {request.method} to a host with rules must not have a body")
        if request.websocket:
            return _deny("a host with rules takes no WebSocket, since rules cannot judge one")
        for name, rule in self._rules_for(target)[target.port].items():
            if not _fits(rule, request):
                continue
            if rule.credential and not (request.origin.tls or rule.credential.plain_http):
                return _deny(
                    f"the credential for {target.host} is not sent over plain HTTP; use https://",
                    f"plain_http = true in {name}.credential",
                )
            return Verdict("allow", f"{name} matches", name)
        if flaw := paths.ambiguity(request.path):
            return _deny(f"the path has {flaw}, so no rule for {target.host} can match it")
        reason = f"no rule for {target.host} allows this method and path"
        return _deny(reason, _rule_line(target, request))

    def without_lookup(self, origin: Origin, *, behind_proxy: bool) -> DialPlan | None:
        """For an allowed origin whose address the settings give, or leave to the host's proxy.

        An address that the user wrote out may be private, with no entry in `allow_private`.
        """
        if named := self._named_addresses(origin.target.host):
            return DialPlan(origin, named, host_of(named[0]))
        if behind_proxy and self._network.company_proxy_resolves:
            return DialPlan(origin, [], origin.target.host)
        return None

    def after_lookup(self, origin: Origin, answers: Sequence[Address]) -> DialPlan:
        """Those of the resolver's answers, of which there is at least one, that may be dialled."""
        usable = [
            address
            for address in answers
            if not non_public_kind(address) or any(address in named for named in self._private)
        ]
        if not usable:
            reason = f"{origin.target.host} resolves to a {non_public_kind(answers[0])} address"
            raise Denied(reason, mend=f'network.allow_private = ["{answers[0]}"]')
        safe_by_name = usable == answers and self._spelt_out(origin.target)
        return DialPlan(origin, usable[:MAX_ATTEMPTS], origin.target.host if safe_by_name else None)

    def without_tunnel(self, plan: DialPlan) -> Origin:
        """What to ask of a proxy of the host's own that opens no tunnel for plain HTTP.

        It writes the Host header from the URL, so it needs the name, and looks that up again. It
        gets only a name that the user spelt out, and whose every address has just passed.
        """
        target = plan.origin.target
        if plan.url_host:
            return Origin(Target(plan.url_host, target.port), tls=False)
        trust_it = "network.company_proxy_resolves = true"
        raise Denied(
            f"the host's own proxy takes plain HTTP only by name, and {target.host} could "
            "then lead to an address that was not checked; use https://",
            mend=trust_it if self._spelt_out(target) else self._how_to_allow(target),
        )

    def _how_to_allow(self, target: Target) -> str:
        return self._allow_by.format(shlex.quote(_pattern(target)))

    def _spelt_out(self, target: Target) -> bool:
        """Whether the user wrote this very name. Under a wildcard, the container chose it."""
        return (target.host, target.port) in self._allow or target.host in self._rules

    def _named_addresses(self, host: str) -> list[Address]:
        if address := address_of(host) or self._fixed.get(host):
            return [address]
        return _LOOPBACK if host == "localhost" else []

    def _rules_for(self, target: Target) -> dict[int, dict[str, NetworkRule]]:
        """By port, those of the narrowest pattern only: a wider one must not undo them."""
        patterns = [target.host] if self._is_model(target) else patterns_for(target.host)
        return next((self._rules[host] for host in patterns if host in self._rules), {})

    def _is_model(self, target: Target) -> bool:
        return target.host == PROVIDER_HOST or any(
            model.port == target.port and self._spellings(model.host) & self._spellings(target.host)
            for model in self._models
        )

    def _ruled_alias(self, target: Target) -> str | None:
        """The host with rules that the settings themselves put at this bare address, if any."""
        if target.host == "localhost" or address_of(target.host):
            spellings = self._spellings(target.host)
            for host in [*spellings, "localhost", *self._fixed]:
                if target.port in self._rules.get(host, {}) and spellings & self._spellings(host):
                    return host
        return None

    def _spellings(self, host: str) -> set[str]:
        return {host, *map(host_of, self._named_addresses(host))}


def named_rules(network: Network) -> dict[str, NetworkRule]:
    return {f"network.rules[{index}]": rule for index, rule in enumerate(network.rules)}


def _fits(rule: NetworkRule, request: ProxyRequest) -> bool:
    if rule.methods is not None and request.method not in rule.methods:
        return False
    return rule.paths is None or any(paths.matches(each, request.resource) for each in rule.paths)


def _deny(reason: str, mend: str = "") -> Verdict:
    return Verdict("deny", reason, mend=mend)


def _pattern(target: Target) -> str:
    return target.host if target.port in WEB_PORTS else str(target)


def _rule_line(target: Target, request: ProxyRequest | None = None) -> str:
    """The narrowest rule that allows it, as TOML."""
    fields = f'host = "{_pattern(target)}"'
    if request:
        if not (request.method.isalpha() and request.method.isupper()):
            return ""
        path = unquote(request.path)
        # The container chose this path, so it must not slip a wildcard into our advice.
        plain = path.isprintable() and not {"*", "%"} & set(path)
        quoted = json.dumps(path if plain else "/...", ensure_ascii=False)
        fields += f', methods = ["{request.method}"], paths = [{quoted}]'
    return f"{{ {fields} }} in network.rules"
