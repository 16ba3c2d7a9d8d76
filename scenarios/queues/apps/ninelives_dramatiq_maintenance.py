# mypy: ignore-errors
"""Makes dramatiq look for the messages of dead workers at every command, in any app.

By default one command in a thousand does, so recovery would depend on chance and on real time.
"""

import dramatiq
from dramatiq.brokers.redis import MAINTENANCE_SCALE

dramatiq.get_broker().maintenance_chance = MAINTENANCE_SCALE
