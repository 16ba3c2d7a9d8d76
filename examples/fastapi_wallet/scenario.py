import psycopg

from ninelives import Scenario, Worker


def check_deposited_once(ctx):
    with psycopg.connect(ctx.url) as connection:
        (balance,) = connection.execute("SELECT balance FROM wallets").fetchone()
    assert balance == 10, f"a deposit of 10 left a balance of {balance}"


CURL = ["curl", "-fsS", "--retry", "5", "--retry-all-errors", "-H", "Idempotency-Key: a"]
client = Worker([*CURL, "-X", "POST", "{url:web}/deposits/10"], faults=[])
web = Worker(["uvicorn", "wallet:app", "--port", "{port}"], name="web", protocol="http")
scenario = Scenario(
    store="postgres",
    environment={"DATABASE_URL": "{url}"},
    setup_once=["python", "wallet.py"],
    workers=[web, client, client],
    checks=[check_deposited_once],
)
