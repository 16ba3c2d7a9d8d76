from collections import Counter

import redis

from ninelives import Scenario, Worker
from workers import mail


def each_letter_sent_once(ctx):
    with redis.Redis.from_url(ctx.url) as client:
        sent = Counter(map(int, client.lrange("sent", 0, -1)))
        for letter in range(1, int(client.get("written")) + 1):
            assert sent[letter] == 1, f"letter {letter} was sent {sent[letter]} times"


outbox = Scenario(
    store="redis",
    workers=[Worker(mail.work, lifetime="loop")] * 2,
    recover=[mail.finish],
    checks=[each_letter_sent_once],
)
