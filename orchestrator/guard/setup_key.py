"""What a set-up step may see and reach, and the key that its result is kept under.

A result goes to any run with the same key, so the key covers everything in `Sight`, and a step's
sandbox is given nothing that is not in there.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.config.environment import SetupStep
from orchestrator.config.hosts import HostPattern, patterns_for
from orchestrator.config.network import Network, NetworkRule
from orchestrator.guard.files.patterns import Globs
from orchestrator.guard.files.tree import Entry, Tree, ancestors
from orchestrator.guard.network.destinations import PROVIDER_HOST

_VERSION = 1


@dataclass(frozen=True)
class Sight:
    tenant: str | None
    image: str
    """Its digest."""
    earlier: str | None
    """The key of the step before, which covers all that came before that."""
    command: str
    variables: tuple[dict[str, str], ...]
    network: Network
    files: dict[str, Entry]

    @property
    def key(self) -> str:
        facts = vars(self) | {
            "version": _VERSION,
            "variables": [[*each.items()] for each in self.variables],  # one may name another
            "network": self.network.model_dump(mode="json", exclude_defaults=True),
            "files": {path: [entry.mode, entry.oid] for path, entry in self.files.items()},
        }
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def network_of(step: SetupStep, runs: Network) -> Network:
    """Its own hosts alone. The run's rules for those still bind, and its word on addresses."""
    if not (step.allow or step.rules):
        return Network()
    own = {HostPattern.parse(rule.host).host for rule in step.rules}
    bound = [rule for text in step.allow for rule in _binding(HostPattern.parse(text), runs)]
    rules = (*step.rules, *(r for r in bound if HostPattern.parse(r.host).host not in own))
    ways = {"mode": "proxy", "allow": step.allow, "rules": rules, "forwards": (), "publish": ()}
    return runs.model_copy(update=ways)


def _binding(allowed: HostPattern, runs: Network) -> Iterator[NetworkRule]:
    """The run's rules cut down to `allowed`, so that they open nothing more and lend no secret."""
    ruled = [(HostPattern.parse(rule.host), rule) for rule in runs.rules]
    hosts = {pattern.host for pattern, _ in ruled}
    narrowest = next((host for host in patterns_for(allowed.host) if host in hosts), None)
    for pattern, rule in ruled:
        if allowed.host in patterns_for(pattern.host) or pattern.host == narrowest:
            host = allowed.host if pattern.host == narrowest else pattern.host
            ports = {*pattern.ports} & {*allowed.ports}
            for port in sorted(ports) if host != PROVIDER_HOST else ():  # a rule would open it
                yield rule.model_copy(update={"host": f"{host}:{port}", "credential": None})


def inputs(globs: tuple[str, ...], files: Tree) -> dict[str, Entry]:
    """A folder stands for all that is in it."""
    wanted, folders = Globs(globs), dict[str, bool]()

    def below_one(path: str) -> bool:
        if (folder := path.rpartition("/")[0]) not in folders:
            folders[folder] = any(wanted.match(above, True) for above in ancestors(path))
        return folders[folder]

    return {p: entry for p, entry in files.items() if wanted.match(p, False) or below_one(p)}
