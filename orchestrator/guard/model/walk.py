"""The walk over a request's body, which holds every rule about what may be in one.

The provider can fetch URLs, run code and keep data for whoever asks, so it is a way out of the
sandbox. A body passes only if each field, tool, block and source in it is known to do none of
that, or is named in `gateway.allow`. A known way out is refused. What is not known at all may only
be newer than this release, so the body goes on without it. A tool's input or schema is not read.
"""

import re
from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

from orchestrator.guard.model import known
from orchestrator.guard.model.ids import CloudIds
from orchestrator.guard.model.known import Json
from orchestrator.guard.model.tally import Findings, Tally
from orchestrator.guard.strict_json import parse_object
from orchestrator.guard.verdict import Denied
from orchestrator.text import quoted

MAX_SEARCHES = 10  # for one request under a cap
DOCUMENTS = "documents"  # in `left_out`, where it is no word for `gateway.allow`

_NOTE = "[The sandbox's gateway left out content of a kind that it does not know.]"
_NO_ROOM = "[The sandbox's spend cap has no room for this document. Read it as plain text instead.]"
_MODEL = re.compile(r"[!-~]{1,256}")

misshapen = partial(Denied, by="shape")


class Rules(NamedTuple):
    """All that a walk depends on, besides the body."""

    allow: Collection[str]
    models: Collection[str]
    ids: CloudIds | None
    documents: bool = True  # if false, they are left out


class BodyWalk:
    """One walk over one body, which visits each value once. There is a method for each place.

    It takes what is unknown out of the body, and its other findings are then no longer exact.
    """

    def __init__(self, data: bytes, rules: Rules, tallies: Mapping[str, Tally]) -> None:
        """The body's messages and tools are added to `tallies`, which may hold earlier ones."""
        try:
            self.body = parse_object(data)
        except ValueError as error:
            raise misshapen(f"the body is not JSON with one meaning: {error}.") from None
        self._rules, self.tallies = rules, tallies
        self._found = self._elsewhere = Findings()
        self._parts = [self._elsewhere, *(tally.found for tally in tallies.values())]
        self.search_tool: Json = {}
        self.clears_results = False
        self.left_out: dict[str, None] = {}
        self._request(self.body)
        self.found = Findings.of(self._parts)

    def _request(self, body: Json) -> None:
        self._model(body.get("model"))
        for name, value in list(body.items()):
            if name == "messages":
                self._tally(name, _objects(value, name), self._fields)
            elif name == "system":
                self._content(value)
            elif name == "tools":
                self._tally(name, _objects(value, name), self._tool)
            elif name == "context_management":
                self._any(value)
                edits = value.get("edits") if isinstance(value, dict) else None
                self._sift(_objects(edits, "edits"), self._edit)
            elif name in known.FIELDS and not (self._rules.ids and name in known.PLACEMENT):
                self._fields({name: value})
            elif not self._kept(self._other_field, {name: value}):
                del body[name]
        if isinstance(body.get("fallbacks"), str):
            self._model("*")  # the provider would choose, so every model must be allowed

    def _tally(self, name: str, items: list[Json], read: Callable[[Json], None]) -> None:
        """What is found in an item depends on no other, so it holds in a later request too."""
        tally, kept = self.tallies[name], []
        self._found = tally.found
        for place, item in enumerate(items, 1):
            if name == "messages":
                read(item)
            elif not self._kept(read, item):
                continue
            kept.append(item)
            if not self.left_out:
                tally.add(item, to_come=len(items) - place)
        items[:], self._found = kept, self._elsewhere

    def _sift(self, items: list[Json], read: Callable[[Json], None]) -> None:
        items[:] = [item for item in items if self._kept(read, item)]

    def _kept(self, read: Callable[[Json], None], item: Json) -> bool:
        """What is unknown takes the nearest field, tool, edit or block around it along."""
        try:
            read(item)
        except Denied as denied:
            if denied.verdict.by != "unknown":
                raise
            self.left_out[denied.verdict.mend] = None
            return False
        return True

    def _other_field(self, holder: Json) -> None:
        ((name, value),) = holder.items()
        if value in (None, []) and name in known.FEATURES:  # a client's way of not using it
            return
        self._need(_plain_key(name), f"the field {quoted(name)}")
        self._any(value)

    def _need(self, name: str, what: str) -> None:
        feature = known.feature(name[:80])
        if feature not in self._rules.allow:
            reason = (
                f"{what} may make the provider reach out, run code or keep data. "
                f"To let it through, add {quoted(feature)} to gateway.allow."
            )
            raise Denied(reason, "way out" if feature in known.FEATURES else "unknown", feature)
        self._found.features.add(feature)

    def _model(self, model: object) -> None:
        if not isinstance(model, str) or not _MODEL.fullmatch(model):
            raise misshapen("model must be a model's id.")
        names = self._rules.ids.names(model) if self._rules.ids else [model]
        if not any(fnmatchcase(name, each) for name in names for each in self._rules.models):
            raise Denied(f"the model {quoted(model)} is not in gateway.models.", "model")

    def _edit(self, edit: Json) -> None:
        kind = _kind(edit)
        self.clears_results |= known.feature(kind) == "clear_tool_uses"
        if known.feature(kind) not in known.EDITS:
            self._need(kind, f"the context edit {quoted(kind)}")

    def _tool(self, tool: Json) -> None:
        if tool.get("type") not in (None, "custom"):
            self._need(_kind(tool), f"the tool {quoted(tool['type'])}")
            if known.feature(tool["type"]) == "web_search":
                if any(part.searches for part in self._parts):
                    raise misshapen("the web search tool is defined twice.")
                self.search_tool, self._found.searches = tool, _most_uses(tool)
        self._found.input.add_tool(tool)
        self._fields(tool)

    def _content(self, content: object) -> None:
        if not isinstance(content, str):
            for place, block in enumerate(blocks := _objects(content, "content")):
                if block.get("type") == "document" and not self._rules.documents:
                    blocks[place] = {"type": "text", "text": _NO_ROOM}
                    self.left_out[DOCUMENTS] = None
                elif not self._kept(self._block, block):  # the model must not take it for whole
                    blocks[place] = {"type": "text", "text": _NOTE}

    def _block(self, block: Json) -> None:
        kind = _kind(block)
        self._found.documents |= kind == "document"
        if kind in ("document", "image"):
            _objects([block.get("source")], "source")
        if kind not in known.BLOCKS:
            feature = str(block.get("name")) if kind == "server_tool_use" else kind
            self._need(feature, f"the block {quoted(kind)}")
            # It holds the provider's own results, in shapes of their own.
            self._any(block.get("content"))
            block = {**block, "content": None}
        elif kind in ("tool_addition", "tool_removal"):
            self._tool_change(block.get("tool"))
            block = {**block, "tool": None}
        self._found.input.add_block(block)
        self._fields(block)

    def _tool_change(self, change: object) -> None:
        (tool,) = _objects([change], "tool")
        if (kind := _kind(tool)) == "tool_definition":
            self._tool(*_objects([tool.get("definition")], "definition"))
            tool = {**tool, "definition": None}
        elif kind == "tool_reference":
            self._found.input.add_block(tool)
        else:
            self._need("mcp" if kind.startswith("mcp_") else kind, f"the tool {quoted(kind)}")
        self._fields(tool)

    def _source(self, source: Json) -> None:
        if (kind := _kind(source)) not in known.SOURCES:
            self._need(f"{kind}_source", f"a source of type {quoted(kind)}")
        elif source.keys() - known.SOURCE_KEYS or (kind == "base64" and not _is_base64(source)):
            # A gateway that translates for another provider might fetch it all the same.
            raise misshapen(f"a source of type {quoted(kind)} holds more than its own data.")
        self._fields(source)

    def _fields(self, holder: Json, *, blocks: bool = True) -> None:
        for key, value in holder.items():
            _plain_key(key)
            if key == "content" and blocks:
                self._content(value)
            elif key == "source" and isinstance(value, dict):
                self._source(value)
            elif key == "model":
                self._model(value)
            elif key == "ttl":
                self._found.long_cache |= value != "5m"
            elif key == "file_id" and value is not None:
                self._need("file_source", "a reference to a stored file")
            elif key not in known.DATA and not isinstance(value, str):
                self._any(value)

    def _any(self, value: object) -> None:
        """A value with no rule of its own: it may still hide a source or name a model."""
        if isinstance(value, dict):
            self._fields(value, blocks=False)
        elif isinstance(value, list):
            for item in value:
                self._any(item)


def _objects(value: object, name: str) -> list[Json]:
    if value is None:
        return []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise misshapen(f"{name} does not have the shape that the Messages API gives it.")
    return value


def _plain_key(key: str) -> str:
    """Some servers match keys in any case, and would take "Type" over the "type" seen here."""
    if not (key.isascii() and key.islower()):
        raise misshapen(f"the key {quoted(key)} is not one of the Messages API's.")
    return key


def _most_uses(tool: Json) -> int:
    uses = tool.get("max_uses")
    return uses if type(uses) is int and 0 < uses < MAX_SEARCHES else MAX_SEARCHES


def _kind(holder: Json) -> str:
    kind = holder.get("type")
    if not isinstance(kind, str):
        raise misshapen("a block, source, tool or edit has no type.")
    return kind


def _is_base64(source: Json) -> bool:
    """Near enough to tell it from a URL, without the cost of decoding it."""
    return isinstance(data := source.get("data"), str) and data.isascii() and ":" not in data
