"""The state of the fake payment provider, warehouse and carriers."""

from dataclasses import dataclass, field


@dataclass
class ExternalState:
    payments: dict = field(default_factory=dict)
    reserved: dict = field(default_factory=dict)
    released: list = field(default_factory=list)
    sold_out: set = field(default_factory=set)
    cancelled_pickups: list = field(default_factory=list)


external_state = ExternalState()
