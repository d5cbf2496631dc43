"""HTTP model providers: `connect("vendor:model")` returns a provider for `AgentLoop`.

`connection` selects one of the `presets` and builds its adapter. `protocols` encodes requests and
decodes responses, `transport` sends them, `faults` classifies errors, and `catalog` has each
model's limits and prices.
"""

from agentloop.providers.connection import connect
from agentloop.providers.protocols.adapter import Adapter
from agentloop.values.usage import Price

__all__ = ["Adapter", "Price", "connect"]
