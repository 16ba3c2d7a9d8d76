import psycopg

from ninelives import HttpService, Scenario, Worker


def is_order_paid(ctx):
    with psycopg.connect(ctx.urls["db"]) as connection:
        return connection.execute("SELECT FROM shop_order WHERE is_paid").rowcount == 1


def check_charged_once(ctx):
    keys = {request.headers["idempotency-key"] for request in ctx.history.get_requests("pay")}
    assert len(keys) == 1, f"the payment API got {len(keys)} idempotency keys"


GUNICORN = ["gunicorn", "shop.wsgi", "--preload", "--no-control-socket", "-b", "127.0.0.1:{port}"]
CELERY = ["celery", "-A", "shop", "worker", "-c", "1", "--without-mingle", "--without-gossip"]
CURL = ["curl", "-fsS", "--retry", "5", "--retry-all-errors", "-d", "cart=a", "{url:web}/orders"]
scenario = Scenario(
    services={"db": "postgres", "mq": "redis", "pay": HttpService()},
    environment={"DATABASE_URL": "{url:db}", "BROKER_URL": "{url:mq}", "PAYMENTS_URL": "{url:pay}"},
    setup_once=["python", "manage.py", "migrate"],
    workers=[
        Worker(GUNICORN, name="web", protocol="http"),
        Worker(CELERY, name="celery", lifetime="forever"),
        Worker(CURL, name="client", faults=[]),
    ],
    recover=[Worker(["python", "manage.py", "charge_unpaid"], name="cron", lifetime="periodic")],
    warm_up=True,
    until=is_order_paid,
    checks=[check_charged_once],
)
