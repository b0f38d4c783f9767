"""The same program gives the same messages and callbacks through the stock SDK and the sandbox."""

import dataclasses
import difflib
import json
import re
import subprocess
from contextlib import asynccontextmanager

import claude_agent_sdk
import pytest
from claude_agent_sdk import ClaudeAgentOptions, ResultMessage

import orchestrator.sdk
from orchestrator.testing import ScriptedModel
from tests.agent.scenarios import SCENARIOS

pytestmark = pytest.mark.engine

TIMES = re.compile(r".*(_ms|Ms|_at|[Dd]uration.*|timestamp|_time|_seconds)")
IDS = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(msg|toolu)_[0-9a-f]{32}"
    r"|\ba[0-9a-f]{16}\b|(?<=ID: )b\w{8}|(?<=tasks/)b\w{8}|(?<=duration_ms: )\d+"
)


class Trial:
    """One side's run of a scenario, and all that the program could observe of it."""

    def __init__(self, folder, sandboxed):
        self.workspace = folder / "project"
        self.workspace.mkdir(parents=True)
        self.inside = "/workspace" if sandboxed else str(self.workspace)
        self.log, self.messages, self.results = [], [], 0
        self.ordered = True
        self._folder, self._sandboxed = folder, sandboxed
        self.sdk = orchestrator.sdk if sandboxed else claude_agent_sdk

    def write(self, name, text):
        path = (self.workspace / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    async def query(self, steps, branches=None, *, prompt="Go", **options):
        with ScriptedModel(steps, branches=branches) as self.model:
            await self.read(self.sdk.query(prompt=prompt, options=self._options(**options)))

    @asynccontextmanager
    async def client(self, steps, **options):
        with ScriptedModel(steps) as self.model:
            async with self.sdk.ClaudeSDKClient(self._options(**options)) as client:
                yield client

    async def turn(self, client, prompt):
        await client.query(prompt)
        return await self.read(client.receive_response())

    async def read(self, messages):
        async for message in messages:
            self.messages.append(message)
            self.results += isinstance(message, ResultMessage)
        return self.messages

    def observed(self):
        messages = [{"is": type(m).__name__, **dataclasses.asdict(m)} for m in self.messages]
        asked = [
            (request.body["model"], re.findall(r"MARK_\w+", json.dumps(request.body)))
            for request in self.model.requests
            if "count_tokens" not in request.path
        ]
        seen = [self._plain(part) for part in (messages, self.log, asked)]
        return seen if self.ordered else [sorted(part, key=json.dumps) for part in seen]

    def _options(self, env=None, **options):
        env = {**self.model.environment, **(env or {})}
        if not self._sandboxed:
            subprocess.run(["git", "init", "-q", self.workspace], check=True)  # as it is inside
            home = {"HOME": str(self._folder / "home"), "TMPDIR": str(self._folder)}
            env |= home | {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "IS_SANDBOX": "1"}
        return ClaudeAgentOptions(cwd=self.workspace, env=env, **options)

    def _plain(self, value, key=""):
        """Without ids, paths and times, or the one count that depends on the length of paths."""
        if TIMES.fullmatch(key) or key in (
            "task_id",
            "backgroundTaskId",
            "run_id",
            "runId",
            "post_tokens",
        ):
            return key
        if isinstance(value, dict):
            return {key: self._plain(item, key) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain(item) for item in value]
        if not isinstance(value, str):
            return value
        text = IDS.sub("ID", value).replace(self.inside, "WORKSPACE")
        return re.sub(r"/(tmp|home/agent)/[^\s\"']*", "PATH", text)


@pytest.mark.filterwarnings("ignore:can_use_tool")
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
async def test_the_sandbox_agrees_with_the_stock_sdk(scenario, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "stock/home"))  # where the stock readers look
    stock, sandboxed = Trial(tmp_path / "stock", False), Trial(tmp_path / "sandboxed", True)
    await scenario(stock)
    await scenario(sandboxed)
    assert stock.results
    lines = [json.dumps(side.observed(), indent=1).splitlines() for side in (stock, sandboxed)]
    differences = "\n".join(difflib.unified_diff(*lines, "stock", "sandboxed", lineterm=""))
    assert not differences, differences
