"""What a stdio MCP server on the host starts from, and gets of a message that passed the gate.

The gate judges calls. All else in a message is the container's choice too, and a server that was
written for a trusted client obeys it: a file server takes the client's `roots` for its own limits.
So the host is the client. It claims no capability, and passes on only the fields listed here.
"""

import re
from collections.abc import Iterable, Mapping

from orchestrator.guard.gate.crossing import within
from orchestrator.guard.gate.protocol import Json, table, text
from orchestrator.guard.verdict import Denied

_LISTS = ("tools/list", "prompts/list", "resources/list", "resources/templates/list")
_PASSED = {
    "tools/call": ("name", "arguments"),
    "resources/read": ("uri",),
    "ping": (),
    **dict.fromkeys(_LISTS, ("cursor",)),
}
RUN_FROM = ("", "__main__.py", "index.js")  # what an interpreter runs, given a file or a folder
NO_SUCH_METHOD = {"code": -32601, "message": "Method not found"}
# What any program needs. The model's key is not among them.
_INHERITED = re.compile(
    r"HOME|LOGNAME|USER|PATH|SHELL|TMPDIR|LANG|LC_\w+|XDG_\w+|(?i:(HTTPS?|NO)_PROXY)"
    r"|SSL_CERT_(FILE|DIR)|NODE_EXTRA_CA_CERTS|REQUESTS_CA_BUNDLE"
)


def inherited(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if _INHERITED.fullmatch(name)}


def safe_path(real: Mapping[str, str], workspace: str) -> list[str]:
    """Of PATH's folders, each with its real path. A `#!/usr/bin/env` line looks there too."""
    return [
        folder
        for folder in real
        if folder.startswith("/")
        and not (workspace and (within(folder, workspace) or within(real[folder], workspace)))
    ]


def require_outside(real_paths: Iterable[str], workspace: str) -> None:
    """For its program, its folder and the files that it names. One `apply` could rewrite them."""
    for path in real_paths:
        if workspace and within(path, workspace):
            raise Denied(
                f"{path} is part of the workspace, so the host will not run it. Install the "
                "server outside, or run it inside with mcp_servers."
            )


def request(message: Json, number: int) -> Json:
    """Under an id of the host's, so that no answer can be taken for that of another request."""
    method, params = text(message.get("method")), table(message.get("params"))
    if method == "initialize":
        if not re.fullmatch(r"\d{4}-\d\d-\d\d", version := text(params.get("protocolVersion"))):
            raise Denied("The protocol's version is not a date.")
        client = {"name": "sandbox-orchestrator", "version": "1"}
        params = {"protocolVersion": version, "capabilities": {}, "clientInfo": client}
    elif method in _PASSED:
        params = {key: params[key] for key in _PASSED[method] if key in params}
    else:
        raise Denied("A server on the host is not sent this method.")
    return {"jsonrpc": "2.0", "id": number, "method": method, "params": params}


def notification(method: str, **params: object) -> Json:
    return {"jsonrpc": "2.0", "method": method, "params": params}


def answer_to_server(message: Json) -> Json:
    """Its questions, for roots, a model's reply or the user's, never go to the container."""
    outcome = {"result": {}} if message["method"] == "ping" else {"error": NO_SUCH_METHOD}
    return {"jsonrpc": "2.0", "id": message["id"], **outcome}
