"""The decisions around set-up, an image's variables and a workspace on disk."""

from dataclasses import fields, replace

import pytest

from orchestrator.config.base import GIB, MIB
from orchestrator.config.environment import SetupStep
from orchestrator.config.network import Network
from orchestrator.guard.files.leftovers import agents_own, divide, read_names
from orchestrator.guard.files.tree import Change, Entry
from orchestrator.guard.isolation.disk import Usage, judge
from orchestrator.guard.setup_key import Sight, inputs, network_of
from orchestrator.guard.variables import kept_of_image

ONE, TWO = (Entry(0o100644, digit * 40, 1, "pack", 0) for digit in "12")
RULE = {"host": "index.example.com", "methods": ["GET"]}
NETWORK = Network(mode="proxy", allow=["a.example.com"], rules=[RULE])
SIGHT = Sight("acme", "sha256:1", None, "make", ({"A": "1", "B": "$A"}, {}), NETWORK, {"a": ONE})
OTHERS = [
    {"tenant": None},
    {"tenant": "other"},
    {"image": "sha256:2"},
    {"earlier": "a key"},
    {"command": "make all"},
    {"variables": ({"A": "2", "B": "$A"}, {})},
    {"variables": ({"B": "$A", "A": "1"}, {})},
    {"variables": ({"A": "1", "B": "$A"}, {"C": ""})},
    {"network": Network(mode="proxy", rules=[RULE])},
    {"network": Network(mode="proxy", allow=["a.example.com"], rules=[RULE | {"methods": "PUT"}])},
    {"network": NETWORK.model_copy(update={"addresses": {"a.example.com": "192.0.2.1"}})},
    {"files": {"a": TWO}},
    {"files": {"b": ONE}},
    {"files": {"a": ONE._replace(mode=0o100755)}},
    {"files": {"a": ONE, "b": ONE}},
]


def test_all_that_a_step_is_given_is_in_its_key():
    assert {name for other in OTHERS for name in other} == {each.name for each in fields(Sight)}
    assert len({SIGHT.key, *(replace(SIGHT, **other).key for other in OTHERS)}) == len(OTHERS) + 1


def test_the_order_of_files_is_not():
    one, other = {"a": ONE, "b": TWO}, {"b": TWO, "a": ONE}
    assert replace(SIGHT, files=one).key == replace(SIGHT, files=other).key


def test_a_step_gets_no_way_out_of_the_runs_but_is_bound_by_its_rules():
    forward = {"port": 5432, "to": "db.example.com:5432"}
    runs = Network(mode="proxy", allow=["*"], rules=[RULE], forwards=[forward], publish=[8000])
    assert network_of(SetupStep(run="a"), runs) == Network()
    other = network_of(SetupStep(run="a", allow="b.example.com"), runs)
    assert other == Network(mode="proxy", allow=["b.example.com"])


TOKEN = {"credential": {"env": "INDEX_TOKEN"}}


@pytest.mark.parametrize(
    ("allow", "ruled", "bound"),
    [
        ("a.example.com", ["a.example.com"], "0 a.example.com:80, 0 a.example.com:443"),
        ("a.example.com:443", ["a.example.com"], "0 a.example.com:443"),
        ("a.example.com:443", ["*", "*.example.com", "b.example.com"], "1 a.example.com:443"),
        ("*.example.com", ["a.example.com:443", "*:80"], "0 a.example.com:443, 1 *.example.com:80"),
        ("*:443", ["a.example.com"], "0 a.example.com:443"),
        ("api.anthropic.com", ["*"], ""),
        ("a.example.com", ["a.example.com:8443", "example.com"], ""),
    ],
)
def test_the_runs_rules_bind_a_step_however_its_hosts_are_written(allow, ruled, bound):
    rules = [{"host": host, "paths": f"/{number}"} for number, host in enumerate(ruled)]
    network = network_of(SetupStep(run="a", allow=allow), Network(mode="proxy", rules=rules))
    assert ", ".join(f"{rule.paths[0][1:]} {rule.host}" for rule in network.rules) == bound


def test_a_step_has_only_the_credentials_of_its_own_rules():
    runs = Network(mode="proxy", rules=[RULE | TOKEN])
    bound = network_of(SetupStep(run="a", allow=RULE["host"]), runs).rules
    assert {(rule.methods, rule.credential) for rule in bound} == {(("GET",), None)}
    step = SetupStep(run="a", allow=RULE["host"], rules=[RULE | TOKEN])
    assert network_of(step, runs).rules == step.rules


@pytest.mark.parametrize(
    ("globs", "seen"),
    [
        ((), ""),
        (("package.json",), "package.json"),
        (("**/package.json",), "package.json web/package.json"),
        (("web",), "web/package.json web/src/a.js"),
        (("web/", "*.md"), "web.md web/package.json web/src/a.js"),
        (("**",), "package.json web.md web/package.json web/src/a.js"),
    ],
)
def test_inputs(globs, seen):
    files = dict.fromkeys(["package.json", "web.md", "web/package.json", "web/src/a.js"], ONE)
    assert list(inputs(globs, files)) == seen.split()


def test_set_up_can_neither_replace_nor_cover_what_is_the_projects():
    listed = "d.venv f.venv/a dsrc fsrc/made fsrc/mine llib dREADME fREADME/a dempty d.git d.. f/"
    listed += " dempty/too fsrc/.gitignore f.venv/.gitignore"
    names = read_names(listed.replace(" ", "\0").encode())
    left = divide(names, {"src/mine", "lib/mine", "README"}, {"src", "lib"})
    assert left.kept == {".venv", "src/made"}
    assert set(left.in_the_way) == {"src/mine", "lib", "README", "src/.gitignore"}


def test_only_what_is_still_as_set_up_left_it_stays_out_of_a_patch():
    changes = {
        "left": Change(None, ONE),
        "edited": Change(None, TWO),
        "removed": Change(ONE, None),
        "was_a_file": Change(ONE, None),
        "was_a_file/new": Change(None, ONE),
    }
    by_setup = {"left": ONE, "edited": ONE, "removed": None, "was_a_file": None}
    assert list(agents_own(changes, by_setup)) == ["edited", "was_a_file", "was_a_file/new"]


def test_a_large_disk_keeps_a_tenth_of_its_room():
    first = 500 * GIB
    assert judge(Usage(0, 50 * GIB), first, GIB).allowed
    assert not judge(Usage(0, 49 * GIB), first, GIB).allowed


def test_an_images_variables_are_kept_less_its_secrets():
    kept = {
        "JAVA_HOME": "/opt/java",
        "GOPATH": "/go",
        "PIP_INDEX_URL": "https://index.example.com/simple",
        "TOKENIZERS_PARALLELISM": "false",
        "KEYBOARD": "us",
    }
    dropped = {
        **dict.fromkeys(["NPM_TOKEN", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "npm__auth"], "x"),
        **dict.fromkeys(["ANTHROPIC_BASE_URL", "CLAUDE_CONFIG_DIR", "https_proxy", "HOME"], "x"),
        **dict.fromkeys(["MYSQL_PWD", "SSHPASS", "AWS_ACCESSKEY", "DOCKER_AUTH_CONFIG"], "x"),
        "DATABASE_URL": "postgres://app:made-up@db.example.com/app",
        "GOPROXY": "https://made-up@go.example.com",
        "GH": "ghp_" + "a" * 20,
    }
    assert kept_of_image(kept | dropped) == kept


@pytest.mark.parametrize(
    ("counted", "free", "words"),
    [
        (100 * MIB, 9 * GIB, None),
        (100 * MIB + 1, 9 * GIB, "has grown past the 100 MiB"),
        (MIB, 2 * GIB, None),  # others use the disk too
        (MIB, GIB - 1, "nearly full"),
        (None, 9 * GIB - 90 * MIB, None),
        (None, 9 * GIB - 91 * MIB, "cannot be measured"),
    ],
)
def test_a_workspace_on_disk(counted, free, words):
    verdict = judge(Usage(counted, free), 9 * GIB + 10 * MIB, 100 * MIB)
    assert verdict.allowed if words is None else words in verdict.reason
