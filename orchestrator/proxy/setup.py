"""Makes a sandbox's CA and has the container trust it. Nothing that goes in is secret."""

import asyncio
from dataclasses import dataclass
from typing import Self

from orchestrator.config.network import Network
from orchestrator.egress.trust import host_certificates
from orchestrator.proxy.authority import Authority
from orchestrator.proxy.company import CompanyProxy
from orchestrator.proxy.variables import BUNDLE, environment
from orchestrator.wire.guest import Guest


@dataclass(frozen=True)
class Setup:
    """What a sandbox's proxy needs that does not depend on the run."""

    environment: dict[str, str]
    authority: Authority
    trusted: bytes
    """The host's CA bundle."""
    company: CompanyProxy

    @classmethod
    def create(cls, network: Network, port: int) -> Self:
        variables = environment(network, port)
        return cls(variables, Authority(), host_certificates(), CompanyProxy.from_environment())


async def prepare(guest: Guest, network: Network, port: int) -> Setup:
    """Make the sandbox's CA, and have the container trust it beside those that the host trusts."""
    setup = await asyncio.to_thread(Setup.create, network, port)
    await guest.write_file(BUNDLE, setup.authority.certificate + setup.trusted)
    return setup


def prepare_offline() -> Setup:
    """For a proxy that only refuses. The host's own proxy and CAs do not matter to it."""
    return Setup({}, Authority(), b"", CompanyProxy({}, ""))
