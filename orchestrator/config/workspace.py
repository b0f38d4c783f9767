"""The `[workspace]` section: which of the user's files go in, and which come back."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from orchestrator.config.base import GIB, Duration, OneOrMore, Section, Size


def _inside_workspace(pattern: str) -> str:
    pattern = pattern.removeprefix("./")
    if pattern.startswith("!"):
        raise ValueError(
            f"{pattern!r} is an exception, and these lists have none; narrow the others"
        )
    if not pattern.strip("/.") or ".." in pattern.split("/"):
        raise ValueError(f'{pattern!r} names nothing in the workspace; write it like "dist/*.whl"')
    return pattern


Glob = Annotated[str, AfterValidator(_inside_workspace)]
"""A path from the top of the workspace. `*` stays within one name and `**/` spans folders."""


class WorkspaceSettings(Section):
    """What goes into the sandbox and what comes back."""

    storage: Literal["auto", "memory", "disk"] = "auto"
    """Where /workspace is kept. "auto" is disk if it would take a quarter of limits.memory."""
    include: Annotated[tuple[Glob, ...], OneOrMore] = ()
    """Globs of ignored files and secrets that go in all the same, such as ".env.test"."""
    exclude: Annotated[tuple[Glob, ...], OneOrMore] = ()
    """Globs of files that stay out even if git tracks them. Stronger than `include`."""
    history: bool = False
    """Give the sandbox the commits that lead to HEAD. Old commits can hold secrets."""
    artifacts: Annotated[tuple[Glob, ...], OneOrMore] = ()
    """Globs of outputs to copy to the run's folder even if ignored, such as "dist/*.whl"."""
    save_every: Duration = 60
    """How often the changes are saved during a long tool call. They are also saved after each."""
    max_files: int = Field(default=200_000, ge=1)
    """How many files may go in, and how many may come back."""
    max_size: Size = 2 * GIB
    """How much may go in, and how much may come back."""
