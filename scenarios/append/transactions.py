"""Generates random list-append transactions, for any transactional store.

Every appended element is unique in the run, so that a read identifies the appends that it saw.
"""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from ninelives.workers.context import Context

Transaction = list[list[Any]]
"""Steps `["append", key, element]` and `["r", key, list]`. `list` is None until the read runs."""

# A longer interval gives longer lists, and every read records a whole list. A shorter one gives
# fewer transactions the same key.
_KEY_ROTATION_MS = 20


def generate_transactions(
    ctx: Context, *, key_count: int = 5, max_steps: int = 4
) -> Iterator[Transaction]:
    """Yield transactions of 1 to `max_steps` steps indefinitely, on integer keys.

    Every `_KEY_ROTATION_MS`, a new key replaces the oldest of the `key_count` active keys. This
    keeps the lists short without coordination between workers.
    """
    random = ctx.random
    elements = (f"{ctx.worker}.{ctx.incarnation}.{number}" for number in count(1))
    while True:
        # Wall-clock time, so that workers on different hosts use the same keys.
        oldest_key = time.time_ns() // 1_000_000 // _KEY_ROTATION_MS
        active_keys = range(oldest_key, oldest_key + key_count)
        keys = random.choices(active_keys, k=random.randint(1, max_steps))
        yield [
            ["append", key, next(elements)] if random.random() < 0.5 else ["r", key, None]
            for key in keys
        ]
