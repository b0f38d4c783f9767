"""A file that gains a secret is held. Every token here is made up as the tests run."""

import random
import string
import subprocess
import sys
import textwrap

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from orchestrator import Sandbox, SandboxConfig
from orchestrator.config.paths import runs_folder
from orchestrator.config.policy import PolicySettings
from orchestrator.guard.files import leaks
from orchestrator.guard.policy.redaction import MARK, Redactor
from orchestrator.store.shelves import Content
from orchestrator.workspace.changes import Changes
from orchestrator.workspace.delivery import secrets
from orchestrator.workspace.delivery.secrets import secrets_in_changes, without_secrets
from orchestrator.workspace.inbound.source import Source
from tests.workspace.trees import Link, changed, configured, no_secrets, opened, read, write

_random = random.Random(0)


def noise(length, letters=string.ascii_letters + string.digits):
    return "".join(_random.choices(letters, k=length))


def private_key():
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return Ed25519PrivateKey.generate().private_bytes(*form, serialization.NoEncryption()).decode()


def knowing(**redact):
    return Redactor(PolicySettings(redact=redact))


GITHUB, OTHER_GITHUB = ("ghp_" + noise(36) for _ in range(2))
AWS_ID, AWS_SECRET = "AKIA" + noise(16, string.ascii_uppercase + "234567"), noise(40)
AWS = f"aws_access_key_id = {AWS_ID}\naws_secret_access_key = {AWS_SECRET}"
KEY = private_key()
OWN = noise(16)  # of no known form
SLOW = KEY.splitlines()[0] + "\n" + f"{noise(20)} KEY----- " * 30_000  # for the private-key rule


@pytest.fixture
def project(tmp_path):
    return write(tmp_path / "project", {"old.py": f"token = '{GITHUB}'\n", "plain": "text\n"})


@pytest.mark.parametrize(
    ("secret", "kind"),
    [
        (f"sk-ant-api03-{noise(93)}AA", "an Anthropic key"),
        (f"sk-ant-oat01-{noise(93)}AA", "an Anthropic key"),
        (OTHER_GITHUB, "a GitHub token"),
        (f"github_pat_{noise(22)}_{noise(59)}", "a GitHub token"),
        (f"glpat-{noise(20)}", "a GitLab token"),
        (AWS, "an AWS key"),
        (KEY, "a private key"),
    ],
    ids=["api", "login", "github", "fine-grained", "gitlab", "aws", "key"],
)
async def test_a_token_stays_out_of_the_patch_and_the_folder_unless_let_in(project, secret, kind):
    text = f"one\ntwo\n{secret}\n"
    changes = await changed(project, {"new": text, "plain": "edited\n"})
    assert changes.held == {"new": f"line 3 adds {kind}"}
    assert secret.splitlines()[-1] not in changes.patch
    assert changes.apply() == ["plain"]
    changes.apply(include_held=True)
    assert read(project)["new"] == text.encode()


async def test_what_only_looks_like_a_secret_is_not_held(project):
    first, _, last = KEY.splitlines()
    files = {
        "manual": f"ghp_{'x' * 36}\nsk-ant-oat01-{'x' * 95}\n",
        "parser.py": f"FIRST = '{first}'\n# {'Between them is the key. ' * 4}\nLAST = '{last}'\n",
        "lock": f"sha256 = '{noise(64, '0123456789abcdef')}'\nkey = '{noise(40)}'\n",
        "link": f"https://example.com/a.png?X-Amz-Credential={AWS_ID}/20240101\n",
        "fixture.py": f"password = '{noise(24)}'\nurl = 'postgres://me:{noise(12)}@db/test'\n",
    }
    assert (await changed(project, files)).apply() == sorted(files)


def test_every_kind_names_a_rule_of_the_scanner():
    names = [rule["id"].partition(".")[2] for rule in secrets._scanner().rules.metadata()]
    assert [start for start in leaks.KINDS if not any(n.startswith(start) for n in names)] == []


async def test_the_workspace_cannot_excuse_a_secret(project, monkeypatch):
    monkeypatch.chdir(write(project, {"kingfisher.yaml": "filters:\n  skip_words: [ghp_]\n"}))
    comment = "# kingfisher:ignore gitleaks:allow betterleaks:allow pragma: allowlist secret"
    files = {
        "commented.py": f"token = '{OTHER_GITHUB}'  {comment}\n",
        "@octokit/auth-token/README.md": OTHER_GITHUB,  # a path that the rule itself passes over
    }
    assert (await changed(project, files)).held.keys() == files.keys()


@pytest.mark.parametrize(
    ("edits", "held"),
    [
        ({"old.py": f"import os\nTOKEN = '{GITHUB}'\n"}, {}),
        ({"old.py": None, "new.py": f"token = '{GITHUB}'\n"}, {}),
        ({"old.py": None, "new.py": f"import os\ntoken = '{GITHUB}'\n"}, {}),
        ({"new.py": f"token = '{GITHUB}'\n"}, {"new.py": "line 1 adds a GitHub token"}),
        ({"old.py": f"{GITHUB}\n{OTHER_GITHUB}\n"}, {"old.py": "line 2 adds a GitHub token"}),
    ],
    ids=["edited", "renamed", "renamed and edited", "copied", "a second"],
)
async def test_only_an_added_secret_counts(project, edits, held):
    assert (await changed(project, edits)).held == held


async def test_a_key_that_is_indented_is_the_same_key(project):
    write(project, {"a.yml": f"key: |\n{textwrap.indent(KEY, '  ')}"})
    async with opened(project) as box:
        assert not (await box.save({"a.yml": f"key: |\n{textwrap.indent(KEY, '    ')}"})).held
        assert (await box.save({"a.yml": f"key: |\n{private_key()}"})).held


async def test_a_move_that_becomes_a_copy_is_held(project):
    async with opened(project) as box:
        assert not (await box.save({"old.py": None, "new.py": GITHUB})).held
        assert list((await box.save({"old.py": read(project)["old.py"]})).held) == ["new.py"]


async def test_binary_files_links_and_large_files_are_searched(project):
    lines = b"line\n" * (3 * leaks.WINDOW // 5 - 2)  # so the token lies across a window's end
    files = {
        "binary": b"\xff\1" + bytes(500) + OTHER_GITHUB.encode() + bytes(500),
        "utf-16": f"token = {OTHER_GITHUB}\n".encode("utf-16"),
        "link": Link(OTHER_GITHUB),
        "large": lines + OTHER_GITHUB.encode() + b"\n" + lines,
    }
    changes = await changed(project, files | {"large and clean": lines * 2, "image": bytes(500)})
    assert changes.held.keys() == files.keys()
    assert changes.held["large"] == f"line {len(lines) // 5 + 1} adds a GitHub token"


async def test_a_file_that_takes_too_long_is_held_alone(project, monkeypatch):
    monkeypatch.setattr(secrets, "SECONDS", 0.5)
    changes = await changed(project, {"a": SLOW, "b": noise(40)})
    assert changes.held == {"a": leaks.UNSCANNED}
    assert without_secrets(SLOW, no_secrets()) == MARK


async def test_without_its_scanner_a_run_is_saved_and_doubtful_files_are_held(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "kingfisher_sdk", None)
    monkeypatch.setattr(secrets, "_scanner", secrets._scanner.__wrapped__)
    changes = await changed(project, {"doubtful": noise(40), "plain": "short words\n"})
    assert changes.held == {"doubtful": leaks.UNSCANNED}
    assert changes.apply() == ["plain"]


@pytest.mark.parametrize(
    "name", ["GH_TOKEN", "GITHUB_TOKEN", "GH_ENTERPRISE_TOKEN", "GITLAB_TOKEN", "ANTHROPIC_API_KEY"]
)
async def test_the_hosts_variables_are_known(project, monkeypatch, name):
    async with opened(project) as box:
        assert not (await box.save({"new": f"\n{OWN}"})).held
    monkeypatch.setenv(name, OWN)
    save = box.keeper.save
    found = secrets_in_changes(save.changes, save.content, no_secrets())
    assert found == {"new": "line 2 adds a secret that the host knows"}
    assert without_secrets(f"Use {OWN}.", no_secrets()) == f"Use {MARK}."


@pytest.mark.parametrize(
    "value", ["test", "postgres", "sk-ant-test-key", "your-api-key-here", "ghp_" + "x" * 36]
)
async def test_a_placeholder_holds_nothing(project, monkeypatch, value):
    monkeypatch.setenv("GH_TOKEN", value)
    async with opened(project, redactor=lambda: knowing(values=[value])) as box:
        assert not (await box.save({"new": f"key = '{value}'"})).held
    assert without_secrets(value, no_secrets()) == value


async def test_a_policys_values_hold_a_file_and_its_patterns_do_not(project):
    redactor = knowing(values=[f"{OWN}/+"], patterns=["ticket-[0-9]+"])
    async with opened(project, redactor=lambda: redactor) as box:
        files = {"as it is": f"{OWN}/+", "in a URL": f"{OWN}%2F%2B", "pattern": "ticket-1234567890"}
        assert (await box.save(files)).apply() == ["pattern"]


async def test_a_value_learnt_later_counts_from_the_next_change(project):
    redactor = no_secrets()
    async with opened(project, redactor=lambda: redactor) as box:
        assert not (await box.save({"new": OWN})).held
        redactor = redactor.including(OWN)
        assert not (await box.save(thorough=True)).held
        assert list((await box.save({"plain": "edited"})).held) == ["new"]
        assert list((await box.save(thorough=True)).held) == ["new"]


async def test_a_resumed_run_that_does_not_know_the_value_still_holds_the_file(project):
    async with opened(project, redactor=lambda: knowing(values=[OWN])) as first:
        held = (await first.save({"new": OWN, ".envrc": f"\n{OWN}"})).held
    assert held[".envrc"] == "a shell would load it, and line 2 adds a secret that the host knows"
    async with opened(Source.saved(first.run_folder, configured())) as second:
        assert (await second.save()).held == held
        assert list((await second.save({"new": "mended"})).held) == [".envrc"]


async def test_the_rest_applies_when_a_held_file_takes_a_folders_place(project):
    write(project, {"place/inner": "text"})
    changes = await changed(project, {"place": OTHER_GITHUB, "plain": "edited"})
    assert changes.apply() == ["place/inner", "plain"]
    assert "place" not in read(project)


async def test_a_save_reads_only_what_is_new(project, monkeypatch):
    sizes, pieces = [], Content.pieces
    async with opened(project) as box:
        await box.save({"clean": noise(30), "held": OTHER_GITHUB})
        monkeypatch.setattr(Content, "pieces", lambda c, e: sizes.append(e.size) or pieces(c, e))
        assert list((await box.save({"next": "seven.."})).held) == ["held"]
    assert sizes == [7]


@pytest.mark.parametrize(("text", "loaded"), [("Fix the test", False), (noise(40), True)])
def test_the_scanner_is_loaded_only_when_needed(text, loaded):
    program = f"""if True:
        import sys
        from tests.workspace.trees import no_secrets
        from orchestrator.workspace.delivery.secrets import without_secrets
        without_secrets({text!r}, no_secrets())
        print("kingfisher_sdk" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"{loaded}\n"


def test_text_loses_its_secrets_and_nothing_else():
    text = f"Fix é: {GITHUB}, {OWN}.\n{KEY}\n{AWS}\nThe end."
    clean = without_secrets(text, knowing(values=[OWN]))
    aws = f"aws_access_key_id = {MARK}\naws_secret_access_key = {MARK}"
    assert clean == f"Fix é: {MARK}, {MARK}.\n{MARK}\n\n{aws}\nThe end."
    ordinary = f"Set the cache key = {AWS_SECRET}\n"
    assert without_secrets(ordinary, no_secrets()) == ordinary


@pytest.mark.engine
async def test_no_way_out_of_a_real_sandbox_lets_a_secret_through(project, monkeypatch):
    def command(*arguments):
        line = [sys.executable, "-m", "orchestrator", *arguments]
        return subprocess.run(line, capture_output=True, text=True, check=True)

    monkeypatch.setenv("DATABASE_PASSWORD", OWN)
    config = SandboxConfig(policy={"redact": {"env": ["DATABASE_PASSWORD"]}})
    async with Sandbox(config, workspace=project) as box:
        script = f"echo {OTHER_GITHUB} > token; echo {OWN} > password; echo edited > plain"
        await box.exec(["sh", "-c", script])
        held = (await box.changes()).held
        assert list(held) == ["password", "token"]
        live = command("diff", box.run_id)
    for done in (live, command("diff", box.run_id)):
        assert "+edited" in done.stdout and "line 1 adds a GitHub token" in done.stderr
        assert not any(secret in done.stdout + done.stderr for secret in (OWN, OTHER_GITHUB))
    assert Changes.load(runs_folder() / box.run_id).held == held
    command("apply", box.run_id)
    assert sorted(read(project)) == ["old.py", "plain"]
    command("apply", box.run_id, "--include-held")
    assert read(project)["token"] == f"{OTHER_GITHUB}\n".encode()
