import redis
from workers.scenarios import outbox

from workers import mail


def test_each_letter_is_sent_once_despite_kills(ninelives):
    ninelives.run(outbox, faults=["kill"], duration=1)


def test_a_taken_letter_outlives_the_server(ninelives_redis):
    with redis.Redis.from_url(ninelives_redis.url) as client:
        client.rpush("outbox", 7)
        mail.take(client)
    ninelives_redis.server.crash()
    ninelives_redis.server.start()
    with redis.Redis.from_url(ninelives_redis.url) as client:
        assert client.lrange("taken", 0, -1) == [b"7"]
