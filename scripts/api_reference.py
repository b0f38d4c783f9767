"""The Python API's page, from the signatures and docstrings in its source."""

import ast
import dataclasses
import enum
import inspect
import re
import textwrap

import orchestrator
from orchestrator import testing

GROUPS = {
    "Running an agent": "query ClaudeSDKClient Sandbox SandboxPool run_batch "
    "spawn_claude_code_process SandboxConfig Principal",
    "What comes back": "",
    "Errors": "OrchestratorError ConfigError SandboxError LimitError ReplayError SandboxWarning",
}


def definition(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def members(node):
    """A class's public methods and fields, each with its docstring."""
    for each, after in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(each, ast.AnnAssign):
            documented = isinstance(after, ast.Expr)
            name, words = each.target.id, after.value.value if documented else ""
        elif isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef):
            name, words = each.name, ast.get_docstring(each) or ""
        else:
            continue
        if not name.startswith("_") and not is_internal(each):
            yield each, words


def is_internal(node):
    """A method is for users if it has a docstring and is no validator. Any property is."""
    if isinstance(node, ast.AnnAssign):
        return False
    marks = " ".join(map(ast.unparse, node.decorator_list))
    return "validator" in marks or not ("property" in marks or ast.get_docstring(node))


def call(name, function):
    """With no types for its arguments, as in Python's own manual. Editors show them."""
    for each in ast.walk(function.args):
        if isinstance(each, ast.arg):
            each.annotation = None
    arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(function.args))
    return f"{name}({arguments})"


def signature(node):
    if isinstance(node, ast.AnnAssign):
        default = f"={node.value.value!r}" if isinstance(node.value, ast.Constant) else ""
        return f"{node.target.id}: {ast.unparse(node.annotation)}{default}"
    marks, returns = [*map(ast.unparse, node.decorator_list)], ast.unparse(node.returns)
    if any(mark.endswith("property") for mark in marks):
        return f"{node.name}: {returns}"
    if "asynccontextmanager" in marks:
        given = re.search(r"\[(.*)\]", returns)[1]
        return f"async with {call(node.name, node)} as {given}"
    waits = isinstance(node, ast.AsyncFunctionDef) and "AsyncIterator" not in returns
    return f"{'await ' * waits}{call(node.name, node)} -> {returns}"


def code(text):
    """Annotations that the source quotes are shown like any other."""
    return "`{}`".format(re.sub(r"(: |-> )'([^']+)'", r"\1\2", text))


def entry(name, thing):
    node = definition(thing)
    yield f"### {name}\n"
    if not isinstance(node, ast.ClassDef):
        yield f"{code(signature(node))}\n"
    elif is_made_by_users(name):
        starts = [each for each in node.body if getattr(each, "name", "") == "__init__"]
        yield from (f"{code(call(name, start))}\n" for start in starts)
    yield f"{ast.get_docstring(node)}\n"
    if isinstance(thing, enum.EnumType):
        yield ", ".join(f"`{each.name}`" for each in thing) + "\n"
    if isinstance(node, ast.ClassDef):
        ours = [base for base in thing.__mro__[::-1] if base is thing or is_unlisted(base)]
        own = [member for base in ours for member in members(definition(base))]
        if name == "SandboxConfig":  # the settings have a page of their own
            own = [member for member in own if hasattr(member[0], "args")]
        for member, words in own:
            yield f"- {code(signature(member))}{words and ': '}{' '.join(words.split())}"
        if own:
            yield ""


def is_unlisted(base):
    return dataclasses.is_dataclass(base) and base.__name__ not in orchestrator.__all__


def is_made_by_users(name):
    return name in GROUPS["Running an agent"].split() or name in testing.__all__


def lines():
    placed = " ".join(GROUPS.values()).split()
    for title, names in GROUPS.items():
        yield f"## {title}\n"
        for name in names.split() or [n for n in orchestrator.__all__ if n not in placed]:
            yield from entry(name, getattr(orchestrator, name))
    yield "## orchestrator.testing\n"
    for name in testing.__all__:
        yield from entry(name, getattr(testing, name))
