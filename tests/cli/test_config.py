"""Settings as people write them."""

import json
import re
import tomllib

import jsonschema
import pytest

from orchestrator import ConfigError, SandboxConfig
from orchestrator.config.paths import user_config_file
from tests.cli.in_process import command

CLEAN = 'runtime = "runsc"\n\n[limits]\nmemory = "2g"\ntimeout = "90m"\n'


def load(tmp_path, data, **overrides):
    file = tmp_path / "réglages du projet.toml"
    file.write_bytes(data.encode() if isinstance(data, str) else data)
    return SandboxConfig.load(file, **overrides)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\n\n" + CLEAN.replace("\n", "  \n\n").rstrip(),
        *(CLEAN.replace("2g", size) for size in ("2G", "2gb", "2 GiB", "2048m")),
        *(CLEAN.replace("90m", time) for time in ("1h30m", "1.5h", "90 minutes", "5400")),
    ],
)
def test_spellings_give_the_same_settings(tmp_path, text):
    config = load(tmp_path, text)
    assert (config.runtime, config.limits.memory, config.limits.timeout) == ("runsc", 2**31, 5400)


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (CLEAN.replace("memory", "memroy"), "limits: unknown key 'memroy'; did you mean 'memory'"),
        (CLEAN.replace("[limits]", "[Limits]"), "did you mean 'limits'"),
        (CLEAN.replace("2g", "2,5g"), "limits.memory: '2,5g' is not a size"),
        (CLEAN.replace('"2g"', "2"), "limits.memory"),
        (CLEAN.replace('"2g"', "2g"), "line 4"),
        (CLEAN.replace('"2g"', "\u201c2g\u201d"), "line 4.*LEFT DOUBLE QUOTATION MARK"),
        (CLEAN.replace(' "2g"', '\xa0"2g"'), "line 4.*NO-BREAK SPACE"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("#" * 2**20 + "\n", "1 MiB"),
        ("version = 2", "version"),
    ],
    ids=range(10),
)
def test_a_wrong_file_is_named_with_its_fault(tmp_path, data, says):
    with pytest.raises(ConfigError, match=f"réglages du projet.toml.*{says}"):
        load(tmp_path, data)


def test_the_strongest_source_wins_and_tables_merge(tmp_path, monkeypatch):
    user_config_file().parent.mkdir(parents=True)
    user_config_file().write_text('image = "own"\n[limits]\ncpus = 1\nmemory = "1g"\ntimeout = 1')
    monkeypatch.setenv("ORCHESTRATOR_LIMITS_TIMEOUT", "2s")
    monkeypatch.setenv("ORCHESTRATOR_RUNTIME", "from-variable")
    config = load(tmp_path, CLEAN, runtime="from-flag")
    assert (config.image, config.runtime) == ("own", "from-flag")
    assert (config.limits.cpus, config.limits.memory, config.limits.timeout) == (1, 2**31, 2)


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_LIMITS_MEMORY", "lots")
    with pytest.raises(ConfigError, match="ORCHESTRATOR_LIMITS_MEMORY"):
        SandboxConfig.load()


def test_the_current_folder_is_never_read(tmp_path, monkeypatch):
    for name in ("orchestrator.toml", "config.toml", ".orchestrator.toml"):
        (tmp_path / name).write_text(CLEAN)
    monkeypatch.chdir(tmp_path)
    assert SandboxConfig.load() == SandboxConfig()


def test_init_writes_a_file_that_changes_nothing_until_it_is_uncommented(tmp_path):
    assert command("init").returncode == 0
    assert SandboxConfig.load().model_dump() == SandboxConfig().model_dump()
    uncommented = re.sub(r"(?m)^# (\w+ = )", r"\1", user_config_file().read_text())
    config = load(tmp_path, uncommented)
    limits = SandboxConfig(limits={"host_memory": "1g"}).limits  # the one with no fixed default
    assert (config.runtime, config.limits) == ("runsc", limits)
    jsonschema.validate(tomllib.loads(uncommented), json.loads(command("init", "--schema").stdout))


def test_init_overwrites_nothing(tmp_path):
    (file := tmp_path / "config.toml").write_text(CLEAN)
    assert command("init", file).returncode == 2
    assert file.read_text() == CLEAN
