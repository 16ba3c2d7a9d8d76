"""Runs a proxy on its own thread, so that the test's thread can be the client."""

import queue
import selectors
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import redis

from ninelives.crash.proxy.server import Proxy
from ninelives.harness.services import get_driver

TIMEOUT_SECONDS = 30


class ProxyThread:
    """A listener that releases every exchange, or queues its events if `is_intercepting`."""

    def __init__(self, url):
        self.is_intercepting = False
        self.exchanges = []
        self.planned_error = None  # A label prefix and a variant, for the next matching request.
        self.failure_count = 0
        self.protocol_errors = queue.Queue()
        self.events = queue.Queue()
        self._calls = queue.Queue()
        self._selector = selectors.DefaultSelector()
        self._wakeup_writer, self._wakeup_reader = socket.socketpair()
        self._selector.register(self._wakeup_reader, selectors.EVENT_READ)
        self.server = Proxy(self._selector, url, get_driver(url).wire_protocol, self)
        self.url = self.server.listen("alice")
        self._is_running = True
        self._loop = ThreadPoolExecutor(1).submit(self._run_loop)

    @property
    def labels(self):
        return [exchange.label for exchange in self.exchanges]

    def on_request(self, exchange):
        self.exchanges.append(exchange)
        if self.planned_error and exchange.label.startswith(self.planned_error[0]):
            variant = self.planned_error[1]
            self.planned_error = None
            if variant in exchange.list_errors():
                exchange.inject_error(variant).on_failure = self._count_failure
        if self.is_intercepting:
            self.events.put(("request", exchange))
        else:
            exchange.forward()

    def on_reply(self, exchange):
        if self.is_intercepting:
            self.events.put(("reply", exchange))
        else:
            exchange.deliver()

    def on_lost(self, exchange):
        self.events.put(("lost", exchange))

    def on_protocol_error(self, worker, reason):
        self.protocol_errors.put((worker, reason))

    def wait_for_event(self, expected_event):
        event, exchange = self.events.get(timeout=TIMEOUT_SECONDS)
        assert event == expected_event, exchange.label
        return exchange

    def wait_for_protocol_error(self):
        worker, reason = self.protocol_errors.get(timeout=TIMEOUT_SECONDS)
        assert worker == "alice"
        return reason

    def complete_exchange(self):
        exchange = self.wait_for_event("request")
        self.call(exchange.forward)
        self.call(self.wait_for_event("reply").deliver)
        return exchange

    def call(self, function, *arguments):
        """Call `function` on the proxy's thread, after the traffic that has already arrived."""
        result = Future()
        self._calls.put(lambda: result.set_result(function(*arguments)))
        self._wakeup_writer.send(b".")
        return result.result(TIMEOUT_SECONDS)

    def connect(self):
        return socket.create_connection(("127.0.0.1", urlsplit(self.url).port), TIMEOUT_SECONDS)

    def close(self):
        self._is_running = False
        self._wakeup_writer.send(b".")
        self._loop.result(TIMEOUT_SECONDS)
        for resource in (self._wakeup_writer, self._wakeup_reader, self._selector):
            resource.close()

    def _count_failure(self):
        self.failure_count += 1

    def _on_wakeup(self):
        self._wakeup_reader.recv(1)
        if self._is_running:
            while self._poll_events(0, runs_calls=False):
                pass
            self._calls.get()()

    def _poll_events(self, timeout, runs_calls=True):
        ready = self._selector.select(timeout)
        traffic = [(key, events) for key, events in ready if key.fileobj is not self._wakeup_reader]
        for key, events in traffic:
            key.data(events)
        if runs_calls and len(traffic) < len(ready):
            self._on_wakeup()
        return bool(traffic)

    def _run_loop(self):
        try:
            while self._is_running:
                self._poll_events(None)
        finally:
            self.server.close()


@pytest.fixture
def start_proxy():
    proxies = []

    def start(url):
        proxies.append(ProxyThread(url))
        return proxies[-1]

    yield start
    for proxy in proxies:
        proxy.close()


@pytest.fixture
def proxy(start_proxy, redis_url):
    """A proxy to Redis. The tests in postgres/ override this fixture and `direct_client`."""
    return start_proxy(redis_url)


@pytest.fixture
def direct_client(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        yield client
        client.flushall()


@pytest.fixture
def run_in_thread():
    """Starts a blocking call on a daemon thread, and returns its future."""

    def start(function, *arguments):
        future = Future()

        def run():
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

    return start
