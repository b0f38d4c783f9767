"""Services, forwards and published ports: each is a stream on a pipe, and never a network."""

import asyncio
import io
import json
import socket
import subprocess
import tarfile

import pytest

from orchestrator import ConfigError, LimitError, OrchestratorError, Sandbox, SandboxConfig
from orchestrator.backends.docker import blocking, build, engine
from tests.cli.in_process import command
from tests.proof.leaks import on_engine
from tests.support.agents import bash
from tests.support.projects import PACKAGES, write

pytestmark = pytest.mark.engine

START = """\
PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
initdb --no-sync -A trust -U app "$PGDATA" && exec postgres -k /tmp "$@"
"""
TEST = """\
set -e
ask() { psql "$DATABASE_URL" -v ON_ERROR_STOP=1 -qtAc "$1"; }
test "$(ask 'select sum(n) from prices')" = 5050
ask "select repeat('x', 3000000)" | wc -c
tail -n +3 /proc/net/dev | cut -d: -f1 | xargs
"""
ECHO = """
#include <arpa/inet.h>
#include <stdlib.h>
#include <stdio.h>
#include <unistd.h>
int main(int n, char **arguments) {
    struct sockaddr_in at = {AF_INET, htons(7000)};
    int server = socket(AF_INET, SOCK_STREAM, 0), client;
    if (bind(server, (void *)&at, sizeof at) || listen(server, 9)) return 1;
    while ((client = accept(server, 0, 0)) >= 0) {
        dprintf(client, "%s %s %d %d", arguments[1], getenv("WORD"), getuid(), access("/", W_OK));
        close(client);
    }
}
"""


def make_image(name, files):
    with tarfile.open(fileobj=(context := io.BytesIO()), mode="w") as archive:
        for path, data in files.items():
            entry = tarfile.TarInfo(path)
            entry.size, entry.mode = len(data), 0o755
            archive.addfile(entry, io.BytesIO(data))
    query = {"t": name, "networkmode": "none", "forcerm": "True"}
    with (docker := engine.connect()).doing("build"):
        reports = list(blocking.build(docker.api, io.BytesIO(context.getvalue()), query))
    assert not any(map(blocking.error_in, reports)), reports
    return name


@pytest.fixture
def postgres_without_python():
    """Debian's PostgreSQL, laid out as the usual image is: an entry point, a volume, a user."""
    recipe = f"""
        FROM {build.build(engine.connect(), packages=PACKAGES)}
        USER root
        RUN rm -r /usr/bin/python* /usr/lib/python3* /usr/local/bin/* /usr/local/libexec
        COPY start /start
        ENV PGDATA=/var/lib/postgresql/data
        VOLUME /var/lib/postgresql/data
        USER postgres
        ENTRYPOINT ["/bin/sh", "/start"]
        CMD ["-p", "5432"]
    """
    return make_image("tests-postgres", {"Dockerfile": recipe.encode(), "start": START.encode()})


def serving(*services, **more):
    return SandboxConfig(environment={"services": services}, **more)


@pytest.mark.parametrize("image", ["own", "plain"])
def test_a_project_passes_against_postgresql(request, script, cli, tmp_path, runtime, image):
    service = f'command = {json.dumps(START)}\nvariables = {{ PGDATA = "/tmp/data" }}'
    if image == "plain":
        service = f'image = "{request.getfixturevalue("postgres_without_python")}"'
    (config := tmp_path / "config.toml").write_text(f"""
        runtime = "{runtime}"
        task.check = "sh test.sh"
        [environment]
        packages = {PACKAGES}
        variables.DATABASE_URL = "postgresql://app@localhost/postgres"
        [[environment.services]]
        name = "db"
        port = 5432
        {service}
    """)
    create = "create table prices as select generate_series(1, 100) n"
    script(
        bash(f"until pg_isready -h localhost; do :; done; psql $DATABASE_URL -c '{create}'"), "Ok"
    )
    workspace = write(tmp_path / "project", {"test.sh": TEST})
    done = cli("run", "Go", "--json", "--workspace", workspace, "--config", config)
    outcome = json.loads(done.stdout)
    assert (outcome["status"], outcome["output"]) == ("done", "3000001\nlo\n"), done.stderr
    assert "ready to accept connections" in command("logs", "last", "db").stdout
    assert "service.connection" in command("audit", "show", "last").stdout


async def test_an_image_with_no_shell_and_no_libc(tmp_path, runtime):
    compiler = ["gcc", "-static", "-x", "c", "-", "-o", tmp_path / "server"]
    subprocess.run(compiler, input=ECHO.encode(), check=True)
    recipe = b'FROM scratch\nCOPY server /\nENV WORD=own\nENTRYPOINT ["/server"]\nCMD ["usual"]'
    files = {"Dockerfile": recipe, "server": (tmp_path / "server").read_bytes()}
    service = {"name": "echo", "image": make_image("tests-echo", files), "port": 7000}
    ask = ["bash", "-c", "cat < /dev/tcp/localhost/7000"]
    before = await on_engine()
    async with Sandbox(serving(service, runtime=runtime)) as box:
        assert (await box.exec(ask)).stdout == "usual own 1000 -1"
    assert [each for each in await on_engine() - before if "-kit-" not in each] == []
    service |= {"command": ["given"], "variables": {"WORD": "$WORD!"}, "user": 4242}
    async with Sandbox(serving(service, runtime=runtime)) as box:
        assert (await box.exec(ask)).stdout == "given own! 4242 -1"
    with pytest.raises(ConfigError, match="No sandbox runs as root"):
        await Sandbox(serving(service | {"user": "root"})).__aenter__()


async def test_a_service_has_nothing_of_the_runs(tmp_path, index):
    look = f"ls -A /workspace; echo $MINE; curl -s {index.url}; curl -s 127.0.0.1:17702; id -u"
    web = f"cd /tmp; ({look}; grep CapEff /proc/self/status) > index.html; python3 -m http.server"
    config = serving({"name": "web", "port": 8000, "command": web}).changed(
        environment={"variables": {"MINE": "mine"}},
        network={"mode": "proxy", "allow": [index.host.replace("127.0.0.1", "localhost")]},
    )
    async with Sandbox(config, workspace=write(tmp_path, {"a": "1"})) as box:
        said = (await box.exec(["curl", "-s", "localhost:8000"])).stdout
    assert (said.split(), index.requests) == (["1000", "CapEff:", "0" * 16], [])


@pytest.mark.parametrize(
    ("ending", "error", "words"),
    [
        ("exit 4", OrchestratorError, "it exited with code 4. It last said: bad config"),
        ("exit 0", OrchestratorError, "must stay in the foreground"),
        ("sleep 60", LimitError, "nothing listened on port 8000 within 1 s.*bad config"),
    ],
)
async def test_a_service_that_does_not_start_says_why(ending, error, words):
    broken = {"name": "web", "port": 8000, "command": f"echo bad config >&2; {ending}"}
    fine = {"name": "fine", "port": 8001, "command": "python3 -m http.server 8001"}
    before = await on_engine()
    with pytest.raises(error, match=f"Service web: .*{words}") as raised:
        await Sandbox(serving(broken | {"start_timeout": 1}, fine)).__aenter__()
    assert command("logs", raised.value.run_id, "web").stdout == "bad config\n"
    assert await on_engine() == before


async def test_a_service_that_dies_stops_the_run_and_its_work_is_saved():
    serve = "import socket as s; a = s.create_server(('', 8000)); a.accept(); a.accept()"
    service = {"name": "db", "port": 8000, "command": f'python3 -c "{serve}"; echo PANIC; exit 2'}
    with pytest.raises(OrchestratorError, match=r"Service db: it exited with code 2.*PANIC"):
        async with Sandbox(serving(service)) as box:
            await box.exec(["sh", "-c", "echo 1 > work; curl localhost:8000; sleep 60"])
    assert (await box.changes()).files == ["work"]


async def test_a_forward_carries_plain_tcp_to_one_place():
    async def speak_first(reader, writer):
        writer.write(b"hello ")
        writer.write((await reader.read()).upper())
        writer.close()

    talk = """if 1:
        import socket
        with socket.create_connection(("localhost", 6379)) as cache:
            cache.sendall(b"ping"), cache.shutdown(1), print(cache.makefile().read())"""
    async with await asyncio.start_server(speak_first, "127.0.0.1") as server:
        port, events = server.sockets[0].getsockname()[1], []
        network = {
            "forwards": [{"port": 6379, "to": f"cache.example.com:{port}"}],
            "addresses": {"cache.example.com": "127.0.0.1"},
        }
        async with Sandbox(SandboxConfig(network=network), on_event=events.append) as box:
            assert (await box.exec(["python3", "-c", talk])).stdout == "hello PING\n"
    (seen,) = [event["data"] for event in events if event["kind"] == "network.request"]
    assert (seen["method"], seen["host"], seen["addresses"]) == (
        *("TCP", "cache.example.com"),
        ["127.0.0.1"],
    )


async def test_a_published_port_is_on_loopback_for_the_run_alone(runtime):
    events, config = [], SandboxConfig(network={"publish": "0:8000"}, runtime=runtime)
    async with Sandbox(config, on_event=events.append) as box:
        (port,) = [e["data"]["host_port"] for e in events if e["kind"] == "port.published"]
        start = "python3 -m http.server >/dev/null 2>&1 & until curl -s localhost:8000; do :; done"
        await box.exec(["sh", "-c", f"echo page > index.html; {start}"])
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        assert (await reader.read()).endswith(b"\r\n\r\npage\n")
        writer.close()
        with open("/proc/net/tcp") as table:
            listening = [row.split()[1] for row in table if row.split()[3] == "0A"]
        assert [at for at in listening if at.endswith(f":{port:04X}")] == [f"0100007F:{port:04X}"]
        with pytest.raises(ConfigError, match=f"Cannot publish on port {port}"):
            await Sandbox(SandboxConfig(network={"publish": f"{port}:8000"})).__aenter__()
    socket.create_server(("127.0.0.1", port)).close()
