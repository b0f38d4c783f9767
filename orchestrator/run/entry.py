"""The ways in for a program that already uses the Agent SDK."""

import functools
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import suppress
from typing import Any

import claude_agent_sdk
from claude_agent_sdk import ClaudeAgentOptions, Message, Transport

from orchestrator.config import SandboxConfig
from orchestrator.errors import ConfigError
from orchestrator.principal import Principal
from orchestrator.run.plan import OnBlocked, RunRequest, workspace_folder
from orchestrator.run.transport import SandboxTransport
from orchestrator.tasks import shielded


def spawn_claude_code_process(
    options: ClaudeAgentOptions | None = None,
    config: SandboxConfig | None = None,
    *,
    principal: Principal | None = None,
    on_event: Callable[[dict[str, Any]], None] | None = None,
    on_blocked: OnBlocked | None = None,
) -> Transport:
    """A transport for the SDK's own `query` or `ClaudeSDKClient`. Give those the same options.

    Each connection is one run in a new sandbox, with `options.cwd`, if set, as its workspace.
    `on_event` gets each event of the audit trail, on another thread.
    `on_blocked` is as in `Sandbox`.
    """
    options = options or ClaudeAgentOptions()
    config, workspace = config or SandboxConfig.load(), workspace_folder(options.cwd)
    asked = RunRequest(config, workspace, principal, on_event=on_event, drop_in=True)
    return SandboxTransport(options, asked, on_blocked)


async def query(
    *,
    prompt: str | AsyncIterable[dict[str, Any]],
    options: ClaudeAgentOptions | None = None,
    transport: Transport | None = None,
    config: SandboxConfig | None = None,
    principal: Principal | None = None,
    on_event: Callable[[dict[str, Any]], None] | None = None,
    on_blocked: OnBlocked | None = None,
) -> AsyncIterator[Message]:
    """`claude_agent_sdk.query`, in a sandbox. `orchestrator diff` shows what the run changed."""
    transport = _sandboxed(
        transport, config, principal, on_event, on_blocked
    ) or spawn_claude_code_process(
        options, config, principal=principal, on_event=on_event, on_blocked=on_blocked
    )
    messages = claude_agent_sdk.query(prompt=prompt, options=options, transport=transport)
    try:
        async for message in messages:
            yield message
    finally:
        # After a `break` the SDK leaves its three generators to the garbage collector, which may
        # come too late. With the transport closed, they soon reach their own ends.
        with shielded():
            try:
                await transport.close()
            finally:
                with suppress(Exception):
                    async for _ in messages:
                        pass


class ClaudeSDKClient(claude_agent_sdk.ClaudeSDKClient):
    """`claude_agent_sdk.ClaudeSDKClient`, in a sandbox. Each connection is one run."""

    def __init__(
        self,
        options: ClaudeAgentOptions | None = None,
        transport: Transport | None = None,
        *,
        config: SandboxConfig | None = None,
        principal: Principal | None = None,
        on_event: Callable[[dict[str, Any]], None] | None = None,
        on_blocked: OnBlocked | None = None,
    ) -> None:
        super().__init__(options)
        self._given = _sandboxed(transport, config, principal, on_event, on_blocked)
        self._spawn = functools.partial(
            spawn_claude_code_process,
            config=config,
            principal=principal,
            on_event=on_event,
            on_blocked=on_blocked,
        )

    async def connect(self, prompt: str | AsyncIterable[dict[str, Any]] | None = None) -> None:
        # Only now, because a program may change `options` until it connects.
        super().__init__(self.options, self._given or self._spawn(self.options))
        await super().connect(prompt)


def _sandboxed(transport: Transport | None, *settings: object) -> Transport | None:
    if transport is not None and not isinstance(transport, SandboxTransport):
        raise ConfigError(
            "A transport of your own would run the agent outside the sandbox. Leave it out, or "
            "import this name from claude_agent_sdk."
        )
    if transport and any(setting is not None for setting in settings):
        raise ConfigError(
            "With a transport, give config, principal and on_event to that, and on_blocked too."
        )
    return transport
