"""A small workflow application with a manual clock."""

import copy
from contextlib import contextmanager

import pytest

from ninelives.engines.bridge.declarations import Source, declare_source
from ninelives.engines.bridge.envelopes import Identity
from ninelives.engines.bridge.events import make_event
from ninelives.engines.contracts.contract import parse_contract
from ninelives.engines.contracts.errors import EngineError
from ninelives.engines.mvcc import Database, open_backend
from ninelives.engines.runtime import Action, Catalog, Runtime, StoredProvider


def make_contract(name, contract_type, version="1.0.0", **fields):
    schema = {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}}
    wrapper = {"dialect": "json-schema-2020-12", "value": schema}
    fields["data_schema" if contract_type == "event" else "input_schema"] = wrapper
    header = {"kind": "mdbase.contract", "contract_type": contract_type}
    return parse_contract({**header, "id": name, "version": version, **fields})


def add_to_total(call, effects):
    total = (effects.get("total") or 0) + call.input["n"]
    effects.put("total", total)
    if call.input["n"] < 0:
        raise ValueError("n must not be negative")
    return {"total": total}


class App:
    """Each event adds its number to a total, and then adds that total again."""

    lease_millis = 1000
    make_contract = staticmethod(make_contract)

    def __init__(self, url, namespace):
        self.url = url
        self.namespace = namespace
        self.now = 1_000_000
        self.database = Database(open_backend(url, namespace))
        self.source = Identity("counter", "test", "1.0.0")
        self.counted = make_contract("test.counted", "event")
        self.add = make_contract("test.add", "action", behavior={"idempotency": "optional"})
        self.contracts = [self.counted, self.add]
        self.providers = [self.make_provider("adder")]
        step = {"action": {"id": "test.add", "version": "^1.0.0"}}
        self.workflow = {
            "type": "runtime_workflow",
            "id": "twice",
            "version": "1.0.0",
            "name": "Add twice",
            "enabled": True,
            "triggers": [{"id": "count", "event": {"id": "test.counted", "version": "^1.0.0"}}],
            "steps": [
                {"id": "first", **copy.deepcopy(step), "input": {"n": {"$expr": "event.data.n"}}},
                {
                    "id": "second",
                    **copy.deepcopy(step),
                    "requires": {"capabilities": ["add.again"]},
                    "input": {"n": {"$expr": "steps.first.output.total"}},
                },
            ],
        }
        self.policy = {
            "type": "runtime_policy",
            "id": "rules",
            "version": "1.0.0",
            "enabled": True,
            "executors": {"default": "here"},
            "grants": [{"capability": "add.again", "mode": "allow"}],
        }

    def make_provider(self, name, idempotent=True, function=add_to_total, contract=None):
        action = Action(contract or self.add, function, idempotent)
        return StoredProvider(self.database, Identity(name, "test", "1.0.0"), [action])

    def open(self, executor="here", extra_workflows=(), extra_sources=()):
        """Return a new runtime on the same store, as another process would create."""
        catalog = Catalog(
            contracts=self.contracts,
            sources=[
                declare_source(source, [Source(self.counted)])
                for source in (self.source, *extra_sources)
            ],
            providers=self.providers,
            workflows=[self.workflow, *extra_workflows],
        )
        options = {"lease_millis": self.lease_millis, "now_ms": lambda: self.now}
        return Runtime(self.database, catalog, executor=executor, **options)

    def start(self, *numbers):
        runtime = self.open()
        runtime.set_policy(self.policy)
        runtime.admit_all(self.make_event(f"e{index}", n) for index, n in enumerate(numbers))
        return runtime

    def make_event(self, event_id="e", n=1, **data):
        attributes = {"id": event_id, "time": "2026-01-01T00:00:00Z"}
        return make_event(self.counted, self.source, {"n": n, **data}, **attributes)

    def expire_leases(self):
        self.now += self.lease_millis + 1

    @property
    def total(self):
        return self.providers[0].effects().get("total", 0)

    @property
    def dispatch_counts(self):
        return sorted(delivery.arrivals for delivery in self.providers[0].get_deliveries().values())


@pytest.fixture
def app():
    return App("memory", "unused")


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def stored_app(request, tmp_path, namespace):
    if request.param == "sqlite":
        url = f"sqlite:///{tmp_path}/a store.sqlite"
    else:
        url = request.getfixturevalue(f"{request.param}_url")
    app = App(url, namespace)
    with app.database:
        yield app


@pytest.fixture
def expect_error():
    @contextmanager
    def expect_error(code, match=None):
        with pytest.raises(EngineError, match=match) as raised:
            yield
        assert raised.value.code == code

    return expect_error
