"""A batch's tasks: read from JSON Lines and checked, all of them, before any starts."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, StringConstraints, ValidationError, field_validator

from orchestrator.config.base import MIB, OneOrMore, Section
from orchestrator.config.sources import explain
from orchestrator.config.workspace import Glob
from orchestrator.errors import ConfigError
from orchestrator.guard.remote import Remote
from orchestrator.guard.strict_json import parse_object
from orchestrator.principal import Principal

MAX_FILE_BYTES = 256 * MIB  # 100,000 tasks with a page of prompt each
_ERRORS_SHOWN = 20

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Task(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: Text
    prompt: Text
    workspace: str | None = None
    """A git URL, or a folder relative to the tasks file."""
    setup: str | None = None
    check: str | None = None
    verify: str | None = None
    protect: Annotated[tuple[Glob, ...] | None, OneOrMore] = None
    principal: Principal | None = None

    @field_validator("principal", mode="before")
    @classmethod
    def _a_name_is_a_user(cls, value: object) -> object:
        return {"user": value} if isinstance(value, str) else value

    @property
    def fingerprint(self) -> str:
        """A rerun skips a finished task only while this is the same."""
        asked = self.model_dump(mode="json", exclude_none=True)
        return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:16]


class BadTasks(ConfigError):
    def __init__(self, problems: list[str]) -> None:
        self.problems = problems[:_ERRORS_SHOWN]
        if len(problems) > _ERRORS_SHOWN:
            self.problems.append(f"and {len(problems) - _ERRORS_SHOWN} more")
        super().__init__(f"No task was started: {'; '.join(self.problems)}.")


def read(file: Path) -> list[Task]:
    try:
        with file.open("rb") as handle:
            data = handle.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError(f"{file} is larger than the 256 MiB of a tasks file. Split it.")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read the tasks file {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    if text.lstrip().startswith("[") or text.lstrip().partition("\n")[0].strip() == "{":
        raise ConfigError(f"{file} must have one whole JSON object on each line (JSON Lines).")
    return _checked(_lines(text), file.absolute().parent)


def given(tasks: Iterable[Mapping[str, Any]]) -> list[Task]:
    return _checked(((f"task {n}", dict(task)) for n, task in enumerate(tasks, 1)), Path.cwd())


def _lines(text: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"line {number}", line


def _checked(entries: Iterable[tuple[str, str | dict[str, Any]]], folder: Path) -> list[Task]:
    tasks, problems, places = [], [], dict[str, str]()
    for place, entry in entries:
        try:
            task = _task(entry, folder)
            if places.setdefault(task.id, place) != place:
                raise ValueError(f"the id {task.id!r} is also that of {places[task.id]}")
            tasks.append(task)
        except ValidationError as error:
            problems.append(f"{place}: {explain(error)}")
        except json.JSONDecodeError as error:
            problems.append(f"{place}: not JSON at column {error.colno} ({error.msg})")
        except (ValueError, ConfigError) as error:
            problems.append(f"{place}: {str(error).removesuffix('.')}")
    if problems or not tasks:
        raise BadTasks(problems or ["there are none"])
    return tasks


def _task(entry: str | dict[str, Any], folder: Path) -> Task:
    fields = parse_object(entry.encode()) if isinstance(entry, str) else entry
    if isinstance(fields.get("workspace"), Path):
        fields["workspace"] = str(fields["workspace"])
    task = Task.model_validate(fields)
    if not task.workspace:
        return task
    workspace = folder / Path(task.workspace).expanduser()
    if not workspace.is_dir():
        if Remote.parse(task.workspace):
            return task
        raise ValueError(f"the workspace {workspace} is not a folder")
    return task.model_copy(update={"workspace": str(workspace)})
