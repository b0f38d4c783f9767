"""Which provider serves a run, at which address and at what price. Nothing here is dialled."""

import codecs
import json

import pytest
from claude_agent_sdk import ClaudeAgentOptions

from orchestrator import SandboxConfig
from orchestrator.agent.options.fields import command_for
from orchestrator.egress import provider_choice
from orchestrator.egress.provider_choice import choose
from orchestrator.errors import ConfigError
from orchestrator.gateway import providers
from tests.gateway.rig import Rig, request
from tests.support.clouds import only, save_for_claude_code

BEDROCK, VERTEX = {"CLAUDE_CODE_USE_BEDROCK": "1"}, {"CLAUDE_CODE_USE_VERTEX": "true"}
KEY, OFF = {"ANTHROPIC_API_KEY": "key"}, {"CLAUDE_CODE_USE_BEDROCK": "0"}
TOKEN, SKIP = {"ANTHROPIC_AUTH_TOKEN": "token"}, {"CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1"}


@pytest.fixture(autouse=True)
def nothing_set(monkeypatch):
    monkeypatch.delenv("ANTHROPIC_BASE_URL")


def provider(name, variables, **settings):
    config = SandboxConfig(gateway={"provider": name, **settings})
    return providers.make(config.gateway, choose(config, variables))


@pytest.mark.parametrize(
    ("settings", "program", "host", "saved", "chosen"),
    [
        ({}, {}, {}, {}, "anthropic"),
        ({}, {}, {}, BEDROCK, "bedrock"),
        ({}, {}, KEY, BEDROCK, "anthropic"),
        ({}, {}, KEY | VERTEX, BEDROCK, "vertex"),
        ({}, KEY, VERTEX, {}, "anthropic"),
        ({}, OFF, BEDROCK, {}, "anthropic"),
        ({}, {}, OFF, BEDROCK, "anthropic"),
        ({}, BEDROCK | KEY, VERTEX, {}, "bedrock"),
        ({"credential": {"env": "KEY"}}, {}, BEDROCK, {}, "anthropic"),
        ({"base_url": "https://example.com"}, {}, VERTEX, {}, "anthropic"),
        ({}, {}, TOKEN, BEDROCK | SKIP, "bedrock"),
        ({}, TOKEN, BEDROCK | SKIP, {}, "bedrock"),
        ({}, TOKEN, BEDROCK, {}, "anthropic"),
        ({"provider": "foundry"}, BEDROCK, VERTEX, {}, "foundry"),
    ],
)
def test_the_nearest_word_chooses(settings, program, host, saved, chosen, monkeypatch):
    save_for_claude_code({"env": saved})
    for name, value in host.items():
        monkeypatch.setenv(name, value)
    assert choose(SandboxConfig(gateway=settings), program).provider == chosen


def test_a_flag_that_is_passed_over_is_said(monkeypatch):
    monkeypatch.setattr(provider_choice, "warn", (said := []).append)
    choose(SandboxConfig(), KEY)
    save_for_claude_code({"env": BEDROCK})
    choose(SandboxConfig(gateway={"provider": "anthropic"}), KEY)
    assert said == []
    choose(SandboxConfig(), KEY)
    assert "USE_BEDROCK is on, but ANTHROPIC_API_KEY is set" in said[0]


@pytest.mark.parametrize("own", [{"credential": {"env": "K"}}, {"base_url": "https://example.com"}])
def test_a_programs_flag_cannot_take_what_may_be_anthropics(own):
    with pytest.raises(ConfigError, match=r"Set gateway\.provider"):
        choose(SandboxConfig(gateway=own), BEDROCK)
    assert choose(SandboxConfig(gateway=own | {"provider": "bedrock"}), {}).provider == "bedrock"


@pytest.mark.parametrize("name", ["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"])
def test_the_workspace_cannot_hold_the_programs_login(name, tmp_path):
    options = ClaudeAgentOptions(env=BEDROCK | {name: str(tmp_path / "aws")})
    assert command_for(options, tmp_path / "other", SandboxConfig())
    with pytest.raises(ConfigError, match=f"part of the workspace.*{name}"):
        command_for(options, tmp_path, SandboxConfig())


@pytest.mark.parametrize("command", ["run", "batch"])
def test_saved_settings_in_the_workspace_run_nothing(command, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / ".claude"))
    save_for_claude_code({"env": BEDROCK, "awsCredentialExport": f"touch {tmp_path}/ran"})
    (tasks := tmp_path / "tasks.jsonl").write_text('{"id": "a", "prompt": "Go", "workspace": "."}')
    done = cli(command, *([tasks] if command == "batch" else ["--workspace", tmp_path, "Go"]))
    assert "part of the workspace" in done.stderr and not (tmp_path / "ran").exists()
    tasks.write_text('{"id": "b", "prompt": "Go"}')
    cli("batch", tasks)  # with no engine, `run` would fail without waiting for the login
    assert (tmp_path / "ran").exists()


def test_a_settings_file_in_the_workspace_names_no_model(tmp_path):
    (file := tmp_path / "settings.json").write_text('{"modelOverrides": {"a": "arn:b"}}')
    options = ClaudeAgentOptions(settings=str(file))
    assert command_for(options, None, SandboxConfig()).models == {"arn:b"}
    assert command_for(options, tmp_path, SandboxConfig()).models == set()


def test_two_clouds_at_once_are_refused():
    with pytest.raises(ConfigError, match="USE_BEDROCK and CLAUDE_CODE_USE_VERTEX are on"):
        choose(SandboxConfig(), BEDROCK | VERTEX)


def test_of_claude_codes_saved_variables_only_the_clouds_are_used():
    env = {"CLAUDE_CODE_USE_BEDROCK": 1, "AWS_REGION": "eu-west-3", "LD_PRELOAD": "/x.so"}
    save_for_claude_code(codecs.BOM_UTF8 + json.dumps({"env": env}).encode() + b"\r\n")
    name, variables, _ = choose(SandboxConfig(), {})
    assert (name, variables["AWS_REGION"]) == ("bedrock", "eu-west-3")
    assert "LD_PRELOAD" not in variables


def test_what_is_saved_for_one_cloud_is_not_used_for_another():
    saved = {"env": BEDROCK | {"ANTHROPIC_MODEL": "arn:a"}, "modelOverrides": {"a": "arn:b"}}
    save_for_claude_code(saved)
    assert "arn:a" in str(choose(SandboxConfig(), BEDROCK).variables.maps[:-1])
    _, variables, overrides = choose(SandboxConfig(), VERTEX)
    assert (variables.get("ANTHROPIC_MODEL"), overrides) == (None, {})


@pytest.mark.parametrize("data", [b'{"env": {},}', b"[]", b'{"env": "x"}'])
def test_broken_saved_settings_are_named_only_if_they_matter(data):
    save_for_claude_code(data)
    assert choose(SandboxConfig(), KEY).provider == "anthropic"
    with pytest.raises(ConfigError, match=r"settings\.json"):
        choose(SandboxConfig(), {})


def test_only_the_chosen_clouds_variables_are_kept_from_the_agent():
    env = {"AWS_PROFILE": "work", "GOOGLE_CLOUD_PROJECT": "data"}
    for flags, inside in (({}, [*env]), (BEDROCK, [*env][1:]), (VERTEX, [*env][:1])):
        command = command_for(ClaudeAgentOptions(env=env | flags), None, SandboxConfig())
        assert [name for name in env | flags if name in command.environment] == inside


async def test_a_sandbox_keeps_to_one_provider():
    async with Rig() as rig:
        await rig.gateway.check(KEY)
        with pytest.raises(ConfigError, match="provider is anthropic"):
            await rig.gateway.check(BEDROCK)


@pytest.mark.parametrize(
    ("name", "variables", "url"),
    [
        ("bedrock", {}, "bedrock-runtime.us-east-1.amazonaws.com"),
        ("bedrock", {"AWS_DEFAULT_REGION": "a-1"}, "bedrock-runtime.a-1.amazonaws.com"),
        (
            "bedrock",
            {"ANTHROPIC_SMALL_FAST_MODEL": "claude-haiku-4-5@20251001"}
            | {"ANTHROPIC_SMALL_FAST_MODEL_AWS_REGION": "b-2", "AWS_REGION": "a-1"},
            "bedrock-runtime.b-2.amazonaws.com",
        ),
        ("vertex", {}, "us-east5-aiplatform.googleapis.com/v1"),
        ("vertex", {"CLOUD_ML_REGION": "global"}, "aiplatform.googleapis.com/v1"),
        ("vertex", {"CLOUD_ML_REGION": "eu"}, "aiplatform.eu.rep.googleapis.com/v1"),
        ("vertex", {"VERTEX_REGION_CLAUDE_HAIKU_4_5": "b2"}, "b2-aiplatform.googleapis.com/v1"),
        ("foundry", {"ANTHROPIC_FOUNDRY_RESOURCE": "acme"}, "acme.services.ai.azure.com/anthropic"),
    ],
)
def test_the_host_builds_the_address(name, variables, url):
    assert provider(name, variables).base_url("claude-haiku-4-5@20251001") == f"https://{url}"


@pytest.mark.parametrize("value", ["example.com/", "a@example.com#", '"us-east-1"'])
@pytest.mark.parametrize(
    ("name", "variable"),
    [
        ("bedrock", "AWS_REGION"),
        ("vertex", "CLOUD_ML_REGION"),
        ("foundry", "ANTHROPIC_FOUNDRY_RESOURCE"),
    ],
)
def test_a_region_cannot_be_another_host(name, variable, value):
    with pytest.raises(ConfigError, match=f"{variable} must be a plain name"):
        provider(name, {variable: value}).base_url()


OPUS, OLD = "anthropic.claude-opus-5-6", "anthropic.claude-sonnet-4-20250514-v1:0"
OWN_PRICE = {"prices": {f"eu.{OPUS}": {"input": 1, "output": 5}}}


@only("bedrock")
@pytest.mark.parametrize(
    ("model", "variables", "budget", "micro"),
    [
        (f"eu.{OPUS}", {}, {}, 880),
        (OPUS, {}, {}, 880),
        (f"global.{OPUS}", {"ANTHROPIC_BEDROCK_REGION_PREFIX": "global"}, {}, 800),
        (f"eu.{OLD}", {}, {}, 600),
        (f"us-gov.{OPUS}", {"AWS_REGION": "us-gov-west-1"}, {}, 960),
        (f"eu.{OPUS}", {"ANTHROPIC_BEDROCK_SERVICE_TIER": "priority"}, {}, 1540),
        (f"eu.{OPUS}", {}, OWN_PRICE, 200),
    ],
)
async def test_bedrocks_prices(stand_in, model, variables, budget, micro, caplog):
    stand_in.region = variables.get("AWS_REGION", stand_in.region)
    async with Rig(budget=budget) as rig:
        await rig.gateway.check(variables)
        await rig.ask(stand_in, request(model=model, stream=True))
    assert (rig.balance(), caplog.messages) == ((micro, 0), [])


@only("vertex")
async def test_a_model_with_its_own_region_goes_there_at_its_price(stand_in, monkeypatch):
    monkeypatch.setenv("VERTEX_REGION_CLAUDE_5_6_OPUS", "global")
    stand_in.region = "global"
    async with Rig() as rig:
        assert (await rig.ask(stand_in)).status_code == 200
    assert rig.balance() == (800, 0)
