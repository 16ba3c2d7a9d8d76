"""Two shell scripts race to add one to a counter. A worker can be any command.

ninelives explore examples/counter_race.py:broken --faults none
ninelives explore examples/counter_race.py:fixed --faults none
"""

import redis

from ninelives import Scenario

CLI = 'redis-cli --no-auth-warning -u "$1"'
get_then_set = ["sh", "-c", f"{CLI} SET counter $(( $({CLI} GET counter) + 1 ))", "sh", "{url}"]
increment = ["redis-cli", "--no-auth-warning", "-u", "{url}", "INCR", "counter"]


def counted_both(ctx):
    assert redis.Redis.from_url(ctx.url).get("counter") == b"2"


broken = Scenario(store="redis", workers=[get_then_set] * 2, checks=[counted_both])
fixed = Scenario(store="redis", workers=[increment] * 2, checks=[counted_both])
