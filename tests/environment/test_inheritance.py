"""What a resumed run takes from the one before it, and what it must not."""

import pytest

from orchestrator import Principal, SandboxConfig, Status
from orchestrator.config import sources
from orchestrator.config.paths import user_config_file
from orchestrator.policy.policy import redactor_for
from orchestrator.records.runs import RunStore
from orchestrator.run import inheritance


def own_file(text):
    user_config_file().parent.mkdir(parents=True, exist_ok=True)
    user_config_file().write_text(text)


def ran_with(config):
    store = RunStore(config.records)
    run = store.begin(Principal(user="u"))
    inheritance.keep(run.folder, config, redactor_for(config.policy))
    run.finish(Status.DONE)
    return store.find(run.id)


def resumed(run):
    return sources.load(SandboxConfig, None, {}, inheritance.of(run))


def test_a_programs_defaults_do_not_undo_the_users_own_settings():
    own_file('runtime = "runsc"\nbudget.run_usd = 1\npolicy.default = "deny"')
    run = ran_with(SandboxConfig(runtime=None).changed(limits={"memory": "900m"}))
    assert resumed(run) == SandboxConfig.load(limits={"memory": "900m"})


def test_what_the_user_has_since_taken_out_of_their_own_file_stays_out():
    own_file('limits.cpus = 1\n[network]\nmode = "proxy"\nallow = "old.example.com"')
    hosts = ["old.example.com", "flag.example.com"]
    run = ran_with(SandboxConfig.load(network={"allow": hosts}))
    assert list(resumed(run).network.allow) == hosts
    own_file("")
    assert resumed(run) == SandboxConfig(network={"mode": "proxy", "allow": hosts[1:]})


RULE = '[[network.rules]]\nhost = "git.example.com"\ncredential.env = "GIT_TOKEN"\n'


def test_nothing_of_the_users_own_file_is_frozen():
    own_file(f'environment.variables = {{ A = "old", B = "old" }}\nnetwork.mode = "proxy"\n{RULE}')
    own = SandboxConfig.load()
    step = {"run": "create", "rules": own.network.rules}
    run = ran_with(SandboxConfig.load(environment={"variables": {"C": "flag"}, "setup": [step]}))
    assert resumed(run).environment.setup[0].rules == own.network.rules
    own_file('environment.variables.A = "new"')
    wanted = {"variables": {"A": "new", "C": "flag"}, "setup": [{"run": "create"}]}
    assert resumed(run) == SandboxConfig(environment=wanted)


def test_no_secret_is_stored(caplog):
    secret = "made-up-secret-1"
    config = SandboxConfig(
        policy={"redact": {"values": [secret]}, "default": "deny"},
        environment={"variables": {"DSN": f"db:{secret}", "PLAIN": "1"}},
        task={"check": f"check {secret}", "model": "claude-haiku-4-5"},
    )
    run = ran_with(config)
    assert secret not in (run.folder / "settings.json").read_text()
    assert inheritance.of(run) == {
        "environment": {"variables": {"PLAIN": "1"}},
        "task": {"model": "claude-haiku-4-5"},
        "policy": {"default": "deny"},
    }
    assert "DSN, policy.redact.values, task.check" in caplog.text


def test_a_file_of_servers_that_has_changed_is_left_out(tmp_path, caplog):
    (file := tmp_path / "mcp.json").write_text("{}")
    run = ran_with(SandboxConfig(task={"mcp_config": file}))
    assert resumed(run).task.mcp_config == file
    file.write_text('{"mcpServers": {}}')
    assert resumed(run).task.mcp_config is None
    assert "has changed" in caplog.text


@pytest.mark.parametrize(("group", "kept"), [("team", "team"), ("batch-0123", None)])
def test_a_batchs_cap_ends_with_the_batch(group, kept):
    budget = resumed(ran_with(SandboxConfig(budget={"group": group, "group_usd": 5}))).budget
    assert (budget.group, bool(budget.group_usd)) == (kept, bool(kept))
