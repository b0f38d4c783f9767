"""What every provider must do. Each has a stand-in here, which speaks its protocol on loopback.

`Unlike` shares no address, body, signature or framing with Anthropic. That it passes shows that
nothing above the seam depends on one.
"""

import hmac
import json
import re
from dataclasses import dataclass

import httpx2
import pytest

from orchestrator.errors import ConfigError
from orchestrator.gateway import providers
from orchestrator.guard.model.routes import ModelRoute
from orchestrator.guard.verdict import Denied
from tests.gateway.rig import KEY, MODEL, Rig, event, request, until

USAGE = {"input_tokens": 100, "output_tokens": 20}  # $0.0008
MESSAGE = {"type": "message", "model": MODEL, "content": [], "usage": USAGE}
STREAM = [
    {"type": "message_start", "message": MESSAGE | {"usage": USAGE | {"output_tokens": 1}}},
    {"type": "content_block_delta", "delta": {"text": "caf\u00e9\n"}},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": USAGE},
    {"type": "message_stop"},
]


class AnthropicStandIn:
    """The binary's side and the provider's. The host has the secret KEY, in `variable`."""

    variable, stream_type = "ANTHROPIC_API_KEY", b"text/event-stream"

    def asking(self, body, *, count=False):
        """The target and the body with which the binary asks for this Messages request."""
        return "/v1/messages/count_tokens" if count else "/v1/messages?beta=true", body

    def received(self, seen):
        """The Messages request in what came, which must be addressed and signed properly."""
        assert (
            seen.target.removesuffix("?beta=true").removesuffix("/count_tokens") == "/v1/messages"
        )
        assert seen.headers["x-api-key"] == KEY
        return seen.body

    def framed(self, events):
        return b"".join(event(each["type"], **each) for each in events)

    def counted(self, tokens):
        return {"input_tokens": tokens}


@dataclass
class Unlike:
    settings: object
    variables: object
    conceal: object
    credential_name = "UNLIKE_KEY"

    @staticmethod
    def environment(port):
        return {"UNLIKE_URL": f"http://127.0.0.1:{port}"}

    def route(self, method, target):
        if method != "POST" or not re.fullmatch(r"/model/[a-z0-9-]+/(invoke|count_tokens)", target):
            raise Denied("that is not served.", by="route")
        return ModelRoute(generates=target.endswith("invoke"), beta=False)

    def as_messages(self, target, body):
        return json.dumps(json.loads(body) | {"model": target.split("/")[2]}).encode()

    @property
    def base_url(self):
        return self.settings.base_url

    def outgoing(self, route, headers, request):
        body = {key: value for key, value in json.loads(request.data).items() if key != "model"}
        action = "invoke" if route.generates else "count_tokens"
        return f"/model/{request.model}/{action}", headers, json.dumps(body).encode()

    async def sign(self, url, body):
        if not (key := self.variables.get("UNLIKE_KEY")):
            raise ConfigError("Set UNLIKE_KEY.")
        self.conceal(key)
        signed = httpx2.URL(url).raw_path + body
        return {"signature": hmac.digest(key.encode(), signed, "sha256").hex()}

    def rejected(self):
        pass

    def decoder(self, content_type):
        return UnlikeDecoder(streamed=content_type == "application/x-unlike")


@dataclass
class UnlikeDecoder:
    streamed: bool
    unread: bytes = b""

    def feed(self, chunk):
        *frames, self.unread = (self.unread + chunk).split(b"\0")
        return [self.read(frame) for frame in frames]

    def end(self):
        whole = self.read(self.unread)
        return None if self.streamed else whole | {"input_tokens": whole.get("tokens")}

    def read(self, data):
        return json.loads(data) if data.startswith(b"{") and data.endswith(b"}") else {}


class UnlikeStandIn:
    variable, stream_type = "UNLIKE_KEY", b"application/x-unlike"

    def asking(self, body, *, count=False):
        rest = {key: value for key, value in body.items() if key != "model"}
        return f"/model/{body['model']}/{'count_tokens' if count else 'invoke'}", rest

    def received(self, seen):
        signed = seen.target.encode() + seen.data
        assert seen.headers["signature"] == hmac.digest(KEY.encode(), signed, "sha256").hex()
        assert "model" not in seen.body
        return seen.body | {"model": seen.target.split("/")[2]}

    def framed(self, events):
        return b"".join(json.dumps(each).encode() + b"\0" for each in events)

    def counted(self, tokens):
        return {"tokens": tokens}


STAND_INS = {"anthropic": AnthropicStandIn, "unlike": UnlikeStandIn}


@pytest.fixture(params=[*providers.PROVIDERS, "unlike"])
def stand_in(request, provider, monkeypatch):
    """With it, `provider` is the server, and streams a whole reply until it is told otherwise."""
    monkeypatch.setitem(providers.PROVIDERS, "unlike", Unlike)
    monkeypatch.setattr(providers, "IN_USE", request.param)
    stand_in = STAND_INS[request.param]()
    monkeypatch.setenv(stand_in.variable, KEY)
    stand_in.head = [(b"content-type", stand_in.stream_type)]
    provider.answer = lambda exchange: exchange.respond(200, stand_in.head, stand_in.framed(STREAM))
    return stand_in


@pytest.fixture
def run(provider):
    def make(budget=None, **settings):
        return Rig(gateway={"base_url": provider.url, **settings}, budget=budget or {})

    return make


async def ask(rig, stand_in, body, *, count=False, **options):
    target, body = stand_in.asking(body, count=count)
    return await rig.post(body, target, **options)


def test_the_binary_is_sent_to_the_gateway_with_no_secret(stand_in):
    variables = providers.in_use().environment(1234)
    assert any(value.startswith("http://127.0.0.1:1234") for value in variables.values())
    assert KEY not in str(variables)


async def test_a_stream_is_signed_metered_and_passed_on_unchanged(stand_in, provider, run):
    theirs = {"authorization": "Bearer planted", "x-api-key": "planted", "signature": "planted"}
    async with run() as rig:
        reply = await ask(rig, stand_in, request(stream=True), headers=theirs)
    (seen,) = provider.seen
    assert stand_in.received(seen) == request(stream=True)
    assert "planted" not in str(seen.headers)
    assert reply.content == stand_in.framed(STREAM)
    (bill,) = rig.recorded("model.reply")
    assert (bill["usage"], bill["complete"], bill["failure"]) == (USAGE, True, None)
    assert rig.balance() == (800, 0)


async def test_a_whole_reply_is_metered(stand_in, provider, run):
    provider.answer = lambda exchange: exchange.respond(200, [], json.dumps(MESSAGE).encode())
    async with run() as rig:
        assert (await ask(rig, stand_in, request())).json() == MESSAGE
    assert rig.balance() == (800, 0)


async def test_a_cut_stream_is_charged_for_what_it_did_not_say(stand_in, provider, run):
    async def break_off(exchange):
        await exchange.start(200, stand_in.head)
        await exchange.send(stand_in.framed(STREAM[:2]))

    provider.answer = break_off
    async with run() as rig:
        with pytest.raises(httpx2.RemoteProtocolError):
            await ask(rig, stand_in, request(stream=True))
        await until(lambda: rig.recorded("model.reply"))
    assert 400 + 500 * 20 <= rig.balance()[0] <= 400 + 1000 * 20


@pytest.mark.parametrize("status", [401, 429])
async def test_an_error_is_free_and_unchanged_but_for_the_secret(stand_in, provider, run, status):
    said = json.dumps({"error": f"Not now, {KEY}"})
    provider.answer = lambda exchange: exchange.respond(status, [], said.encode())
    async with run({"run_usd": 1}) as rig:
        reply = await ask(rig, stand_in, request(stream=True))
    assert (reply.status_code, reply.text) == (status, said.replace(KEY, "*" * len(KEY)))
    assert (len(provider.seen), rig.balance()) == (1, (0, 0))
    assert "Not now" in rig.recorded("model.reply")[0]["failure"]
    assert KEY not in str(rig.events)


async def test_a_forged_path_reaches_nothing(stand_in, provider, run):
    target, body = stand_in.asking(request())
    forged = [f"{target}/..", f"/x/..{target}", f"{target}&x", f"/{target}", provider.url + target]
    async with run() as rig:
        for method, path in [("GET", target), *(("POST", path) for path in forged)]:
            raw = {"target": path.encode()}
            reply = await rig.client.request(method, "/", json=body, extensions=raw)
            assert reply.status_code == 404, path
        assert provider.seen == provider.counted == []
        assert (await rig.post(body, target)).status_code == 200


@pytest.mark.parametrize("count", [False, True])
async def test_every_body_is_screened(stand_in, provider, run, count):
    fetching = request(tools=[{"type": "web_fetch_20250910", "name": "web_fetch"}])
    async with run(models=["claude-opus-*"]) as rig:
        for body in (fetching, request(model="claude-fable-5")):
            assert (await ask(rig, stand_in, body, count=count)).status_code == 400
    assert provider.seen == provider.counted == []
    async with run(allow=["web_fetch"]) as rig:
        await ask(rig, stand_in, fetching, count=count)
    assert [stand_in.received(seen) for seen in provider.seen + provider.counted] == [fetching]


async def test_a_cap_has_the_input_counted_and_the_reply_shortened(stand_in, provider, run):
    provider.count, provider.count_reply = 3000, stand_in.counted
    pdf = {"type": "document", "source": {"type": "base64", "data": "JVBERi0="}}
    async with run({"run_usd": 1}) as rig:
        await ask(rig, stand_in, request([pdf], stream=True, max_tokens=128_000))
    counted, sent = map(stand_in.received, provider.counted + provider.seen)
    assert counted["messages"] == sent["messages"]
    assert 40_000 < sent["max_tokens"] < 1_000_000 / 22


async def test_a_missing_credential_is_one_line_with_its_mend(stand_in, run, monkeypatch):
    monkeypatch.delenv(stand_in.variable)
    async with run() as rig:
        with pytest.raises(ConfigError, match=rf"\A.*{stand_in.variable}.*\Z"):
            await rig.gateway.check()
        await rig.gateway.check({stand_in.variable: KEY})


@pytest.mark.parametrize("step", [1, 7, 10_000])
def test_events_are_the_same_however_the_bytes_are_cut(stand_in, step):
    provider, data = providers.in_use()(None, None, None), stand_in.framed(STREAM)
    decoder = provider.decoder(stand_in.stream_type.decode())
    pieces = [data[start : start + step] for start in range(0, len(data), step)]
    assert [each for piece in pieces for each in decoder.feed(piece)] == STREAM
    assert decoder.end() is None


@pytest.mark.parametrize("junk", [b"", b"<html>\n", b"data: [\n\xff\0", b"[" * 5000])
def test_what_cannot_be_read_gives_no_usage_and_no_exception(stand_in, junk):
    for kind in (stand_in.stream_type.decode(), "application/json"):
        decoder = providers.in_use()(None, None, None).decoder(kind)
        assert "usage" not in str([decoder.feed(junk), decoder.end()])
