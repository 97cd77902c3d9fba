"""The state of the fake hosting provider and billing service."""

from dataclasses import dataclass, field


@dataclass
class ExternalState:
    archived: list = field(default_factory=list)
    restored: list = field(default_factory=list)
    unreachable: set = field(default_factory=set)
    in_debt: set = field(default_factory=set)
    closed: list = field(default_factory=list)


external_state = ExternalState()
