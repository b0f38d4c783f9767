"""What the agent, the audit trail and the user are told."""

import tomllib

from orchestrator.config.spelling import warn
from orchestrator.proxy.network_log import MAX_SUMMARY, Blocked
from tests.proxy.rig import PUBLIC, drain, request

HOST = "pkg.example.com"


async def test_a_refusal_says_why_in_its_status_line_and_body(proxy):
    async with proxy() as rig, rig.tunnel(f"{HOST}:443") as (answer, _):
        why = f"{HOST}:443 is not in network.allow"
        assert why in answer.reason
        assert why.encode() in answer.body


async def test_each_decision_is_recorded_before_the_connection_and_without_its_query(proxy):
    async with proxy(allow=[HOST]) as rig:
        await rig.http(f"http://{HOST}/file?signature=hush")
        await rig.https(f"{HOST}:443")
        await rig.http("http://evil.test/in?key=hush", "POST")
        await rig.http("http://user:hush@evil.test/", host="evil.test")
    assert rig.events[0] == {
        "host": HOST,
        "port": 80,
        "method": "GET",
        "path": "/file",
        "decision": "allow",
        "reason": f"network.allow has {HOST}",
        "addresses": [PUBLIC],
    }
    assert rig.decisions == ["allow", "allow", "deny", "deny"]
    assert rig.events_at_dial == [1, 2]
    assert "hush" not in f"{rig.events} {rig.proxy.blocked()}"


async def test_a_malformed_request_is_recorded_without_its_text(proxy):
    two_framings = {"Transfer-Encoding": "chunked", "Content-Length": 5}
    async with proxy(rules=[{"host": HOST}]) as rig:
        assert (await rig.send(b"GET /?hush\r\n\r\n")).status == 400
        assert (await rig.https(f"{HOST}:443", "/", "POST", headers=two_framings)).status == 400
    assert [(e["decision"], e["host"]) for e in rig.events] == [("deny", None), ("deny", HOST)]
    assert "hush" not in f"{rig.events} {rig.proxy.blocked()}"
    assert rig.untouched


async def test_what_cannot_be_recorded_is_not_done(proxy, caplog):
    async with proxy(allow=[HOST]) as rig:
        rig.run.trail.seal("run.ended")
        for raw in [request(f"http://{HOST}/"), request(f"{HOST}:443", "CONNECT", host=HOST)]:
            async with await rig.open() as stream:
                await stream.send(raw)
                assert await drain(stream) == b""
        rig.run.finish = lambda status: rig.run.trail.close()
    assert not rig.dialled
    assert caplog.text.count("could not record") == 1


async def test_the_summary_counts_and_gives_the_flag(proxy):
    async with proxy() as rig:
        for authority in [HOST, HOST, "[fd00::1]:81"]:
            await rig.http(f"http://{authority}/")
    first, second = rig.proxy.blocked()
    why = f"{HOST}:80 is not in network.allow"
    assert first == Blocked(f"{HOST}:80", 2, why, f"--allow-host {HOST}")
    assert second.mend == "--allow-host '[fd00::1]:81'"
    assert "a private address" in second.reason


async def test_the_config_lines_in_the_summary_do_allow_the_request(proxy):
    rules = [{"host": HOST, "methods": ["GET"]}]
    url = f"http://{HOST}/a%20%22b%22/[1]"
    async with proxy(rules=rules) as rig:
        await rig.http(url, "PUT")
    line = rig.proxy.blocked()[0].mend.removesuffix(" in network.rules")
    rules.append(tomllib.loads(f"rule = {line}")["rule"])
    async with proxy(rules=rules) as rig:
        rig.answers = ["10.1.2.3"]
        assert b"10.1.2.3" not in (await rig.http(url, "PUT")).raw
    async with proxy(rules=rules, **tomllib.loads(rig.proxy.blocked()[0].mend)["network"]) as rig:
        rig.answers = ["10.1.2.3"]
        assert (await rig.http(url, "PUT")).status == 200
        await rig.http(f"http://{HOST}/*", "PUT")
    assert "*" not in rig.proxy.blocked()[0].mend


async def test_the_summary_is_bounded(proxy):
    async with proxy() as rig:
        for number in range(MAX_SUMMARY + 5):
            await rig.http(f"http://h{number}.example.com/")
    blocked = rig.proxy.blocked()
    assert (len(blocked), blocked[-1].count) == (MAX_SUMMARY + 1, 5)
    assert len(rig.events) == MAX_SUMMARY + 5


async def test_a_host_that_is_down_is_explained_and_is_not_called_blocked(proxy, caplog):
    async with proxy(allow=[HOST]) as rig:
        rig.dial_port = None
        answers = [await rig.http(f"http://{HOST}/"), await rig.https(f"{HOST}:443")]
        rig.answers = []
        answers.append(await rig.https(f"{HOST}:443"))
    assert [answer.status for answer in answers] == [502] * 3
    assert [b"cannot connect" in answer.body for answer in answers] == [True, True, False]
    assert "does not resolve" in caplog.text
    assert rig.proxy.blocked() == []


async def test_a_rule_that_will_hardly_apply_is_reported_only_with_the_network_on(proxy, caplog):
    warn.cache_clear()
    for mode in ("none", "proxy"):
        assert not caplog.text
        async with proxy(mode=mode, rules=[{"host": "doubt.example.com", "methods": ["PSOT"]}]):
            pass
    assert "Did you mean POST?" in caplog.text
