"""What becomes of each field of ClaudeAgentOptions in a sandbox. None is dropped silently."""

import dataclasses
from pathlib import Path

from claude_agent_sdk import ClaudeAgentOptions

from orchestrator.agent import sdk
from orchestrator.agent.options.command import Command, translate
from orchestrator.config import SandboxConfig
from orchestrator.errors import ConfigError
from orchestrator.guard.gate.protocol import table

# The SDK turns these into arguments, variables or protocol messages, or acts on them on the host.
UNCHANGED = frozenset(
    """
    agents ask_when_auto_mode_cannot_check betas client_app debug_stderr effort
    enable_file_checkpointing fallback_model fork_session forward_subagent_text
    include_hook_events include_partial_messages max_budget_usd max_thinking_tokens max_turns
    model output_format permission_mode resume_drops_turn resume_session_at session_id
    session_store_flush strict_mcp_config task_budget thinking tools verbatim_prompts
    wait_for_background_agents
    """.split()  # noqa: SIM905
)
# These reach the container by way of `command`, the gate or the transport.
TRANSLATED = frozenset(
    """
    add_dirs allowed_tools can_use_tool continue_conversation cwd disallowed_tools env extra_args
    hooks load_timeout_ms max_buffer_size mcp_servers permission_prompt_tool_name plugins resume
    sandbox session_store setting_sources settings skills stderr system_prompt
    """.split()  # noqa: SIM905
)
REFUSED = {
    "cli_path": "the sandbox runs the binary in its image. Choose another image with `image`",
    "user": "the agent always runs as the image's unprivileged user. To say whom a run is for, "
    "give it a Principal",
}


def command_for(
    options: ClaudeAgentOptions, workspace: Path | None, config: SandboxConfig
) -> Command:
    _refuse_unsupported(options, workspace, config)
    options = dataclasses.replace(options, cwd=workspace)
    if options.sandbox is not None:
        # To merge it in, the SDK reads a settings file itself, so our checks on the file go first.
        translate(sdk.arguments(dataclasses.replace(options, sandbox=None)), {}, workspace, config)
    return translate(sdk.arguments(options), sdk.environment(options), workspace, config)


def _refuse_unsupported(
    options: ClaudeAgentOptions, workspace: Path | None, config: SandboxConfig
) -> None:
    defaults = type(options)()
    for field in dataclasses.fields(ClaudeAgentOptions):
        name = field.name
        if name not in UNCHANGED | TRANSLATED and getattr(options, name) != getattr(defaults, name):
            reason = REFUSED.get(name, "it is newer than this release of sandbox-orchestrator")
            raise ConfigError(f"ClaudeAgentOptions.{name} is not supported: {reason}.")
    if options.cwd and (workspace is None or Path(options.cwd).resolve() != workspace.resolve()):
        raise ConfigError(
            f"ClaudeAgentOptions.cwd is {options.cwd}, which is not this sandbox's workspace. "
            "Give the folder as `workspace=`, and leave cwd unset."
        )
    prompt_tool = options.permission_prompt_tool_name or ""
    in_process = [n for n, each in table(options.mcp_servers).items() if each.get("type") == "sdk"]
    for name in (*in_process, *(server.name for server in config.host_servers)):
        if prompt_tool.startswith(f"mcp__{name}__"):
            raise ConfigError(
                "ClaudeAgentOptions.permission_prompt_tool_name cannot name an in-process tool, "
                "because the binary calls it past every hook. Use can_use_tool."
            )
