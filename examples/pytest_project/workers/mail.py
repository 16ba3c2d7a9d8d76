"""Workers that take letters from an outbox in Redis, and send each one once."""

import redis


def take(client):
    return client.lmove("outbox", "taken")


def take_in_two_steps(client):
    """The bug: another worker can read the same letter before this one has moved it."""
    letter = client.lindex("outbox", 0)
    client.lmove("outbox", "taken")
    return letter


def send(ctx, client, letter):
    with ctx.operation("send", int(letter)):
        client.pipeline().rpush("sent", letter).lrem("taken", 1, letter).execute()


def work(ctx, take=take):
    with redis.Redis.from_url(ctx.url) as client:
        while ctx.running:
            client.eval("redis.call('RPUSH', 'outbox', redis.call('INCR', 'written'))", 0)
            if letter := take(client):
                send(ctx, client, letter)


def finish(ctx):
    """Send what dead workers had taken, and what nobody took."""
    with redis.Redis.from_url(ctx.url) as client:
        while letter := client.lindex("taken", 0) or take(client):
            send(ctx, client, letter)
