"""The settings of runs on domains."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pcngd.runs import checks
from pcngd.runs.declare import DATA, setting

if TYPE_CHECKING:
    from pcngd.runs.settings import Settings


@dataclass(frozen=True)
class DomainSettings:
    train_domains: str | None = setting(None, checks.names, "the domains to train on", DATA)
    test_domains: str | None = setting(None, checks.names, "the domains to test on", DATA)


def check_domain_settings(settings: Settings) -> None:
    pass
