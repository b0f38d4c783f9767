"""The `[budget]` section: hard caps on what model requests may cost, and the prices used."""

from decimal import Decimal
from typing import Annotated, Self

from pydantic import Field, model_validator

from orchestrator.config.base import Section

Dollars = Annotated[Decimal, Field(ge=0, le=10**9)]
Rate = Annotated[Decimal, Field(ge=0, le=10**5)]


class Price(Section):
    """What one model costs, in US dollars for a million tokens."""

    input: Rate
    """Input that is not cached. Cache writes cost 1.25 times this, or twice for one hour."""
    output: Rate
    """Output, thinking included."""
    cache_read: Rate | None = None
    """Input read from the cache. Unset: a tenth of `input`."""

    @model_validator(mode="after")
    def _cache_is_cheaper(self) -> Self:
        if (self.cache_read or 0) > self.input:  # reservations rely on it
            raise ValueError("cache_read cannot be more than input")
        return self


BATCH_GROUP, ATTEMPTS_GROUP = "batch-", "attempts-"
"""How the group begins that a batch, or the attempts at one task, make for their cap."""


class Budget(Section):
    """Spend caps in US dollars. One that is unset does not apply. Days and months are in UTC."""

    run_usd: Dollars | None = None
    """One run."""
    user_usd_per_day: Dollars | None = None
    """All of one user's runs in a day."""
    user_usd_per_month: Dollars | None = None
    """All of one user's runs in a calendar month."""
    tenant_usd_per_day: Dollars | None = None
    """All of one tenant's runs in a day. Runs with no tenant count as one tenant."""
    tenant_usd_per_month: Dollars | None = None
    """All of one tenant's runs in a calendar month."""
    group: str | None = Field(default=None, pattern=r"^[ -~]{1,256}$")
    """A name for runs that share `group_usd`, such as those of one batch."""
    group_usd: Dollars | None = None
    """All runs that have ever had this `group`."""
    prices: dict[str, Price] = Field(default_factory=dict)
    """Prices by model id, which add to the built-in table or replace its entries."""

    @model_validator(mode="after")
    def _group_is_named(self) -> Self:
        if self.group_usd is not None and self.group is None:
            raise ValueError("group_usd needs group, the name of the runs that share it")
        return self
