"""Sizes, hosts, models and secrets as people write them: meant, or reported with the mend."""

import json

import pytest

from orchestrator import ConfigError, SandboxConfig
from orchestrator.config.base import Section, in_units
from orchestrator.config.hosts import Target
from orchestrator.config.spelling import warn
from orchestrator.guard.model.screen import screen
from orchestrator.guard.network.destinations import Destinations
from orchestrator.guard.policy.redaction import MARK
from orchestrator.guard.verdict import Denied
from orchestrator.policy.policy import redactor_for
from orchestrator.proxy.doubts import doubts

load = SandboxConfig.load


@pytest.fixture(autouse=True)
def nothing_said_yet():
    warn.cache_clear()


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"limits": {"memory": 4096}}, 'at least 64m, not 4096; a bare.*did you mean "4096m"'),
        ({"limits": {"memory": "8"}}, 'did you mean "8g"'),
        ({"limits": {"memory": 1.5}}, 'did you mean "1.5g"'),
        ({"limits": {"memory": "32m"}}, "at least 64m, not '32m'$"),
        ({"records": {"audit_size": 256}}, 'at least 16k.*did you mean "256m"'),
        ({"limits": {"timeout": 0}}, "more than 0, not 0$"),
        ({"network": {"allow": ["https://a.test/x"]}}, "did you mean 'a.test'"),
        ({"network": {"allow": [".a.test"]}}, r"did you mean '\*.a.test'"),
        ({"network": {"allow": [r".*\.a\.test"]}}, r"did you mean '\*.a.test'"),
        ({"network": {"allow": ["domain:a.test"]}}, "did you mean 'a.test'"),
        ({"network": {"allow": ["bücher.test"]}}, "did you mean 'xn--bcher-kva.test'"),
        ({"gateway": {"models": ["*", "!claude-opus-*"]}}, "excepts nothing"),
        ({"workspace": {"exclude": ["!a"]}}, "is an exception"),
        ({"policy": {"redact": {"patterns": ["*token*"]}}}, "it is no glob"),
    ],
)
def test_a_refusal_gives_the_mend(settings, says):
    with pytest.raises(ConfigError, match=says):
        load(**settings)


def test_every_size_and_time_is_refused_in_units():
    sections = {name: part for name, part in SandboxConfig() if isinstance(part, Section)}
    amounts = [
        (name, key)
        for name, section in sections.items()
        for key, field in type(section).model_fields.items()
        if in_units(1024, field) != 1024
    ]
    assert ("kubernetes", "start_timeout") in amounts
    for name, key in amounts:
        with pytest.raises(ConfigError, match=r"(more than 0|at least \d+[kmg]), not -1$"):
            load(**{name: {key: -1}})


@pytest.mark.parametrize(
    ("section", "key", "value", "meant"),
    [
        ("limits", "disk", 10, "10g"),
        ("limits", "scratch", 512, "512m"),
        ("kubernetes", "memory_request", 512, "512m"),
        ("limits", "timeout", 1_800_000, "30m"),
        ("policy", "pdp_timeout", 5000, "5s"),
        ("limits", "disk", 2**30, None),
        ("limits", "timeout", 36_000, None),
        ("policy", "max_argument", 4096, None),
    ],
)
def test_a_number_in_other_units_is_kept_and_reported(caplog, section, key, value, meant):
    assert getattr(getattr(load(**{section: {key: value}}), section), key) == value
    assert f'did you mean "{meant}"' in caplog.text if meant else not caplog.text


def test_a_list_in_a_variable_keeps_the_commas_of_its_patterns(monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_POLICY_REDACT_PATTERNS", "k[0-9]{4,8}, [\"',]x")
    monkeypatch.setenv("ORCHESTRATOR_WORKSPACE_EXCLUDE", '["a", "b"]')
    monkeypatch.setenv("ORCHESTRATOR_POLICY_RULES", '[{"tool": "Bash", "decision": "deny"}]')
    config = load()
    assert config.policy.redact.patterns == ("k[0-9]{4,8}", "[\"',]x")
    assert (config.workspace.exclude, config.policy.rules[0].tool) == (("a", "b"), ("Bash",))


def test_a_misspelt_variable_is_reported(monkeypatch, caplog):
    load()
    assert not caplog.text
    monkeypatch.setenv("ORCHESTRATOR_WORKSPACE_EXCLUDES", "secrets")
    load()
    assert "Did you mean ORCHESTRATOR_WORKSPACE_EXCLUDE?" in caplog.text


def test_a_backslash_that_toml_refuses_gets_its_mend(tmp_path):
    (tmp_path / "a.toml").write_text('workspace.exclude = ["secrets\\prod"]')
    with pytest.raises(ConfigError, match="single quotes"):
        load(tmp_path / "a.toml")


@pytest.mark.parametrize("allow", ["a.test, b.test", ["\u200ba.test\xa0", " B.test"]])
def test_hosts_are_read_through_padding_and_commas(allow):
    destinations = Destinations(load(network={"mode": "proxy", "allow": allow}).network)
    granted = [destinations.connection(Target(f"{x}.test", 443)).allowed for x in "abc"]
    assert granted == [True, True, False]


@pytest.mark.parametrize(
    ("rules", "says"),
    [
        ([{"host": "gti.test"}], "write host = 'git.test'"),
        ([{"host": "*.git.test"}], "does not limit git.test"),
        ([{"methods": "GET, PSOT"}], "Did you mean POST?"),
        ([{"paths": "/a/.*"}], "paths = ['/a/*']"),
        ([{"paths": ["/a/{id}/b "]}], "paths = ['/a/*/b']"),
        ([{"paths": ["/a/*, /b/*"]}], "paths = ['/a/*', '/b/*']"),
        ([{"paths": ["/a/../b"]}], "a dot segment"),
        ([{"paths": ["/a/*"]}, {"paths": ["/a/b"], "credential": {"env": "A"}}], "never applies"),
        ([{"paths": ["/a/b"], "credential": {"env": "A"}}, {"paths": ["/a/*"]}], None),
        ([{"methods": ["GET"]}, {"methods": ["PROPFIND"]}, {"host": "git2.test"}], None),
    ],
)
def test_a_network_rule_that_will_hardly_apply_is_reported(rules, says):
    rules = [{"host": "a.test"} | rule for rule in rules]
    network = load(network={"mode": "proxy", "allow": ["git.test"], "rules": rules}).network
    said = "\n".join(doubts(network))
    assert says in said if says else not said


@pytest.mark.parametrize(
    "models", ["sonnet", "Sonnet[1m]", "Claude-Sonnet-*", "haiku, claude-sonnet-4-5[1m] "]
)
def test_a_model_is_named_as_claude_code_names_it(caplog, models):
    def ask(model):
        body = {"model": model, "max_tokens": 1, "messages": [{"role": "user", "content": "a"}]}
        return screen(json.dumps(body).encode(), load(gateway={"models": models}).gateway)

    assert ask("claude-sonnet-4-5").model == "claude-sonnet-4-5"
    with pytest.raises(Denied, match=r"gateway\.models"):
        ask("claude-opus-4-5")
    assert not caplog.text


@pytest.mark.parametrize(
    ("model", "meant"),
    [
        ("claude-sonet-*", "claude-sonnet-*"),
        ("sonnet-4.5", "claude-sonnet-4-5"),
        ("claude-opus-.*", "claude-opus-*"),
        ("us.anthropic.claude-*", None),
        ("My-Model-1.5", None),
    ],
)
def test_a_model_unlike_any_is_kept_and_reported(caplog, model, meant):
    assert load(gateway={"models": [model]}).gateway.models == (model,)
    assert f"Did you mean {meant!r}?" in caplog.text if meant else not caplog.text


@pytest.mark.parametrize(
    "redact",
    [
        *({"patterns": each} for each in ("\bkey-[0-9]+\b", "/KEY-\\d+/gi", "key-\\d+\n")),
        *({"env": each} for each in ("$TOKEN", "${TOKEN} ", "TOKEN,QUOTED", "QUOTED")),
        {"values": " key-\u200b1234\xa0"},
    ],
)
def test_a_secret_is_redacted_however_it_is_given(monkeypatch, redact):
    monkeypatch.setenv("TOKEN", "key-1234")
    monkeypatch.setenv("QUOTED", '"key-1234"')
    redactor = redactor_for(load(policy={"redact": redact}).policy)
    assert redactor.redact("a key-1234, a key") == f"a {MARK}, a key"


@pytest.mark.parametrize(
    ("redact", "says"),
    [
        ({"patterns": ["hunter2-*"]}, "is no glob"),
        ({"patterns": ["^hunter2[0-9]+$"]}, "has ^ or $"),
        ({"patterns": ["/hunter2\\d+/"]}, "only between slashes"),
        ({"patterns": ["hunter2\\d+ "]}, "only next to a space"),
        ({"values": ["$hunter2"]}, "Move it to `env`"),
        ({"patterns": ["(?m)^a=.*$", "k[0-9]*", "[\x00-\b]+"], "values": ["abcd"]}, None),
    ],
)
def test_a_doubtful_secret_is_reported_but_not_repeated(monkeypatch, caplog, redact, says):
    monkeypatch.setenv("hunter2", "the-secret")
    redactor_for(load(policy={"redact": redact}).policy)
    assert says in caplog.text if says else not caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("edge", "/ ")
def test_the_edges_of_a_pattern_are_part_of_it(edge):
    redactor = redactor_for(load(policy={"redact": {"patterns": [f"{edge}[a-z]+{edge}"]}}).policy)
    assert redactor.redact(f"one{edge}key{edge}two") == f"one{MARK}two"


def test_an_escaped_bracket_does_not_join_two_patterns_in_a_variable(monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_POLICY_REDACT_PATTERNS", r"key\[\d+,token=\w+\]")
    assert redactor_for(load().policy).redact("key[12") == MARK


def test_a_misspelt_secret_variable_is_refused_with_the_nearest(monkeypatch):
    monkeypatch.setenv("DATABASE_PASSWORD", "the-secret")
    with pytest.raises(ConfigError, match=r"Did you mean DATABASE_PASSWORD\?"):
        redactor_for(load(policy={"redact": {"env": ["database_pasword"]}}).policy)
