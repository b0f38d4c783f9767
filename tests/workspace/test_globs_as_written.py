"""`exclude` and `include` as people write them, against what would really go in."""

import pytest

from orchestrator import SandboxConfig
from orchestrator.config.spelling import warn
from orchestrator.workspace.inbound.source import Source

FILES = {"a.txt", "top.log", "api/deep.log", "api/certs/a.crt", "secrets/prod/key", "app/[id]/a"}
KEY, CERTIFICATE = {"secrets/prod/key"}, {"api/certs/a.crt"}


@pytest.fixture
def left_out(tmp_path):
    warn.cache_clear()
    top = tmp_path / "project"
    for path in [*FILES, "api/.env.test"]:
        (top / path).parent.mkdir(parents=True, exist_ok=True)
        (top / path).write_text("x")

    def scan(*more, **settings):
        for path in more:
            (top / path).parent.mkdir(exist_ok=True)
            (top / path).write_text("x")
        source = Source.scan(top, SandboxConfig(workspace=settings))
        source.release()
        return FILES ^ source.baseline.files.keys()

    return scan


@pytest.mark.parametrize(
    "glob",
    [
        *("secrets", "secrets/", "/secrets", "./secrets/**", " secrets ", "secrets\xa0"),
        *("secrets\\prod", ".\\secrets\\*", "\u201csecrets\u201d"),
        "{other,secrets}/prod",
    ],
)
def test_a_plain_meaning_needs_no_word(left_out, caplog, glob):
    assert left_out(exclude=glob) == KEY
    assert "workspace.exclude" not in caplog.text


def test_brackets_in_a_folders_name_may_be_its_own(left_out):
    assert left_out(exclude=["app/[id]"]) == {"app/[id]/a"}


@pytest.mark.parametrize(
    ("glob", "missing", "mend"),
    [
        ("api/certs, secrets", CERTIFICATE | KEY, "'api/certs', 'secrets'"),
        ("other|secrets", KEY, "'secrets'"),
        ("/workspace/secrets", KEY, "'secrets'"),
        ("Secrets", KEY, "'secrets'"),
        ("{top}/secrets", KEY, "'secrets'"),
        ("~/code/project/secrets/", KEY, "'secrets/'"),
        ("C:\\code\\project\\secrets", KEY, "'secrets'"),
        ("project/secrets", KEY, "'secrets'"),
    ],
)
def test_the_near_miss_of_a_glob_that_names_nothing_stays_out(
    left_out, caplog, tmp_path, glob, missing, mend
):
    assert left_out(exclude=[glob.format(top=tmp_path / "project")]) == missing
    assert f"Write {mend}" in caplog.text


@pytest.mark.parametrize(
    ("glob", "missing", "says"),
    [
        ("*.log", {"top.log"}, "does not name api/deep.log, so that goes in. Write '**/*.log'"),
        ("*.crt", set(), "does not name api/certs/a.crt, so that goes in. Write '**/*.crt'"),
        ("prod/", set(), "Write '**/prod/', or '/prod/' for the top folder alone"),
        ("secret/", set(), "Did you mean 'secrets/'?"),
        (r".*\.crt$", set(), "Did you mean '**/*.crt'?"),
        ("~/elsewhere/a", set(), "not as a path of the host"),
        ("/*.log", {"top.log"}, None),
        ("/certs", set(), None),
        ("**/*.log", {"top.log", "api/deep.log"}, None),
        ("node_modules", set(), None),
        ("*,v", set(), None),
    ],
)
def test_any_other_glob_means_what_it_says(left_out, caplog, glob, missing, says):
    assert left_out(exclude=[glob]) == missing
    assert says in caplog.text if says else "workspace.exclude" not in caplog.text


@pytest.mark.parametrize("name", ["api, app", "api|app", "workspace/a.txt"])
def test_a_glob_that_names_a_file_excludes_no_other(left_out, name):
    assert left_out(name, exclude=[f"/{name}"]) == set()


@pytest.mark.parametrize("name", ["a,.env", "workspace/.env"])
def test_a_glob_that_names_a_file_includes_no_other_secret(left_out, name):
    assert left_out(name, ".env", include=[f"/{name}"]) == {name}


def test_a_near_miss_lets_no_secret_in(left_out, caplog):
    assert left_out(include=[".env.test"]) == set()
    assert "Write '**/.env.test'" in caplog.text
    assert left_out(include=["api\\.env.test"]) == {"api/.env.test"}
