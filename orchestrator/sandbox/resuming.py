"""Squares an earlier conversation with the files that a new sandbox really has.

The agent must not believe in work that is gone. What can be taken out of the conversation is, and
the rest is told to the agent with its next prompt, and to the user at once.
"""

import json
import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from orchestrator.agent import calls, rewind
from orchestrator.agent.transcripts import Conversation
from orchestrator.errors import Status
from orchestrator.records.runs import RunRecord
from orchestrator.records.soundness import checked_save
from orchestrator.records.wording import call_in_words, count
from orchestrator.text import one_line
from orchestrator.workspace.changes import Changes
from orchestrator.workspace.listing import some
from orchestrator.workspace.saves import Checkpoint, Save

log = logging.getLogger(__name__)

_NO_LAST_SAVE = (Status.RUNNING, Status.CRASHED, Status.SANDBOX_FAILED, Status.OUT_OF_MEMORY)
_CALLS_NAMED = 20
_NOT_EXACT = "Work was going on at the checkpoint, so the files may hold some of what came next."
_NEW_SANDBOX = (
    "This conversation goes on in a new sandbox. These did not come along: files that git ignores, "
    "such as installed dependencies and build output; commits, whose work is now plain edits; "
    "files outside the working folder; and running processes, whose work may be unfinished."
)


@dataclass
class Resumed:
    conversation: Conversation
    cut_off: bool = False
    """Whether it goes on from a checkpoint, and not from where its run ended."""
    undone: int = 0
    """How many tool calls were taken back."""
    for_agent: list[str] = field(default_factory=list)

    def tell_both(self, text: str) -> None:
        self.for_agent.append(text)
        log.warning("%s", text)


def resume(
    run: RunRecord, conversation: Conversation, *, files_came: bool, foreign: Collection[str]
) -> Resumed:
    """`run` last held the conversation, but for the calls in `foreign`. Blocks.

    Without `files_came`, the workspace is the user's own folder and not that run's.
    """
    if (save := Save.read(run.folder)) is None:  # it never saved, or else this raises
        save = replace(checked_save(run.folder), checkpoint=Checkpoint([], exact=True))
    resumed = Resumed(conversation, cut_off=save.checkpoint is not None)
    if save.checkpoint:
        _rewind(resumed, run, {*save.checkpoint.calls, *foreign})
        if not save.checkpoint.exact:
            resumed.tell_both(_NOT_EXACT)
    elif run.status in _NO_LAST_SAVE:  # a save of version 1 does not say when it was made
        resumed.tell_both(f"Run {run.id} ended badly, so the files may lack its latest work.")
    if run.prompt and not conversation and run.status is not Status.DONE:
        log.warning("Run %s saved no conversation, so its prompt is given again.", run.id)
        resumed.for_agent.append(f"An earlier try was cut off at its start. Its task: {run.prompt}")
    if save.changes and not files_came and not Changes(save).applied:
        resumed.tell_both(
            f"The changes of run {run.id} are not in this workspace: {some(list(save.changes))}."
        )
    elif save.left_out:
        resumed.tell_both(f"Run {run.id} could not save these: {some(save.left_out)}.")
    if any(any(calls.results(entries)) for entries in resumed.conversation.values()):
        resumed.for_agent.append(_NEW_SANDBOX)
        log.info("The sandbox is new: ignored files, commits and processes did not come along.")
    return resumed


def _rewind(resumed: Resumed, run: RunRecord, saved: set[str]) -> None:
    rewound = rewind.rewind(resumed.conversation, saved)
    resumed.conversation, resumed.undone = rewound.conversation, len(rewound.undone)
    kept, lost = count(rewound.kept, "tool call"), count(rewound.undone, "later call")
    log.warning("Run %s was cut off, and goes on from its checkpoint after %s.", run.id, kept)
    if not rewound.undone:
        return
    uses = [(str(use.get("name")), use.get("input")) for use in rewound.undone[:_CALLS_NAMED]]
    named = [one_line(f"{tool} {call_in_words(tool, input)}", 200) for tool, input in uses]
    log.warning("Lost: the work of %s, starting with %s", lost, named[0])
    resumed.for_agent.append(
        "The earlier sandbox was lost, and the files and this conversation have gone back to a "
        f"checkpoint. After it you had made or begun {lost}: {json.dumps(named)}. Their work on "
        "files is gone. What they did outside the sandbox, as through host tools, still stands."
    )
