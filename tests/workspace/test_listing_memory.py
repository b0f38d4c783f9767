"""A listing of files counts against the host's memory for as long as the save lasts."""

import pytest

from orchestrator.config.limits import Limits
from orchestrator.errors import LimitError
from orchestrator.wire import memory
from tests.workspace.test_hostile_replies import impersonate
from tests.workspace.trees import opened, write

LONG_NAMES = """for n in itertools.count():
    send(struct.pack('>cHQ24s250s', b'f', 250, 0, b'', b'%0250d' % n))"""


async def test_an_endless_listing_is_stopped_by_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "PATIENCE", 0)
    async with opened(write(tmp_path / "host", {"a": "1\n"}), Limits(host_memory=2**24)) as box:
        impersonate(box, b"", LONG_NAMES)
        with pytest.raises(LimitError, match=r"limits\.host_memory"):
            await box.save()
        with memory.Allocation(box.guest.memory) as half:  # so all of it was given back
            await half.resize(2**23)
