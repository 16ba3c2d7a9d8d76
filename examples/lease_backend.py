"""A lease registry of your own, on SQLite, with only what the contract requires.

ninelives run lease --factory examples/lease_backend.py:Backend
"""

import sqlite3
import uuid

from ninelives.engines.lease import Claim, Held, NotHeld, Pact, Registry, rules


def digits(instant):
    """SQLite's integers end at 2**63, and text of one width sorts as well."""
    return None if instant is None else f"{instant:020}"


class Jobs(Registry):
    def __init__(self, path, lease_millis):
        self.lease_millis = lease_millis
        self.db = sqlite3.connect(path, isolation_level=None)
        self.db.execute("PRAGMA synchronous = NORMAL")

    def claim(self, dockets, now):
        held = Held(uuid.uuid4().hex, rules.deadline(now, self.lease_millis))
        rows = self.db.execute(
            f"""UPDATE jobs SET retainer = ?, due = ? WHERE id = (
                    SELECT id FROM jobs
                    WHERE due <= ? AND docket IN ({", ".join("?" * len(dockets))}) LIMIT 1)
                RETURNING id, docket, kind, clause""",
            (held.retainer, digits(rules.due(held)), digits(now), *dockets),
        ).fetchall()
        return Claim(Pact(*rows[0]), held.retainer, held.expiry) if rows else None

    def apply(self, retainer, transition):
        with self.db:
            self.db.execute("BEGIN IMMEDIATE")
            row = self.db.execute("SELECT due FROM jobs WHERE retainer = ?", [retainer]).fetchone()
            if row is None:
                raise NotHeld(retainer)
            state = transition(Held(retainer, int(row[0]) - 1))
            self.db.execute(
                "UPDATE jobs SET retainer = ?, due = ? WHERE retainer = ?",
                (getattr(state, "retainer", None), digits(rules.due(state)), retainer),
            )

    def close(self):
        self.db.close()


class Backend:
    def __init__(self, url):
        self.path = url.removeprefix("sqlite:///")

    def seed(self, pacts, lease_millis):
        db = sqlite3.connect(self.path)
        db.executescript("""
            PRAGMA journal_mode = WAL;
            DROP TABLE IF EXISTS jobs;
            CREATE TABLE jobs (id PRIMARY KEY, docket, kind, clause, due, retainer UNIQUE);
            CREATE INDEX jobs_due ON jobs (docket, due);""")
        with db:
            rows = [(pact.id, pact.docket, pact.kind, pact.clause, digits(0)) for pact in pacts]
            db.executemany("INSERT INTO jobs VALUES (?, ?, ?, ?, ?, NULL)", rows)
        db.close()

    def open(self, lease_millis):
        return Jobs(self.path, lease_millis)
