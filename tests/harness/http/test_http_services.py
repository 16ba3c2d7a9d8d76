"""`HttpService`: requests as points, their record in the history, and the service's process."""

import asyncio
import json
import os
import sys
import time
from contextlib import suppress
from http.client import HTTPConnection
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import h11
import pytest

import ninelives
from ninelives import BadInput, Bounds, HttpService, Scenario, Worker
from ninelives.crash.protocols.http.request import HttpRequest
from ninelives.crash.redaction import Redactor
from ninelives.harness.storage.history_files import read_history

TOKEN = "sk_test_4eC39HqLyjWDarjtT1"
SWEEP = Bounds(switches=0, samples=0, joint_tries=0, recovery_crashes=0)
HEADERS = {"Authorization": f"Bearer {TOKEN}", "Cookie": f"id={TOKEN}", "Idempotency-Key": "k1"}
request_paths = []


def answer_with_count(environ, start_response):
    request_paths.append(environ["PATH_INFO"])
    start_response("201 Created", [])
    return [json.dumps([len(request_paths), environ.get("HTTP_AUTHORIZATION")]).encode()]


class StreamingApp:
    """Like a framework's app, it cannot be serialized by value."""

    def __init__(self):
        self.chunks = (chunk for chunk in (b"[", b"]"))

    def __call__(self, environ, start_response):
        start_response("200 OK", [])
        return self.chunks


streaming_app = StreamingApp()


def answer_after_an_hour(environ, start_response):
    time.sleep(3600)
    start_response("200 OK", [])
    return []


def charge(ctx):
    request = Request(f"{ctx.urls['payments']}/charges/123456?retry=1", b'{"cents": 5}', HEADERS)
    return json.load(urlopen(request))


def charge_with_requests(url):
    import requests

    with suppress(requests.ConnectionError):
        return requests.post(url, data=iter([b"a", b"b"])).json() == {}


def charge_with_httpx(url):
    import httpx

    with suppress(httpx.TransportError):
        return httpx.post(url, content=iter([b"a", b"b"]), verify=False).json() == {}


def charge_with_aiohttp(url):
    import aiohttp

    async def post():
        async with aiohttp.request("POST", url, data=b"ab", expect100=True) as response:
            return await response.json() == {}

    with suppress(aiohttp.ClientConnectionError):
        return asyncio.run(post())


def check_charged_once(ctx):
    assert len(ctx.history.get_requests("payments")) == 1


def create_scenario(worker, task=None, **options):
    services = {"payments": HttpService(task)}
    options = {"checks": [check_charged_once], "bounds": SWEEP} | options
    return Scenario(services=services, workers=[worker], **options)


@pytest.mark.parametrize(
    "name", ["Api-Key", "X-Goog-Api-Key", "X-Auth-Token", "Private-Token", "X-Amz-Security-Token"]
)
def test_credential_header_is_redacted_and_fencing_token_is_not(name):
    headers = [("Host", "shop"), (name, TOKEN), ("X-Fencing-Token", "7")]
    request = HttpRequest(h11.Request(method="GET", target="/", headers=headers), b"", b"")
    assert [value for _, value in request.iter_redacted_headers()] == [b"shop", b"***", b"7"]
    assert TOKEN not in Redactor().redact_text(f"{name}: {TOKEN}\n{dict(headers)}")


def test_kill_after_request_charges_twice_and_stores_no_credential(tmp_path):
    def charge_unless_done(ctx):
        if not (ctx.folder / "done").exists():
            charge(ctx)
            os.close(os.open(ctx.folder / "done", os.O_CREAT))

    scenario = create_scenario(charge_unless_done, answer_with_count, recover=[charge_unless_done])
    result = ninelives.explore(scenario, jobs=1, out=tmp_path)
    assert [(entry.point, entry.verdict) for entry in result.sweep[:2]] == [
        ("before POST /charges/<id>", "pass"),
        ("after POST /charges/<id>", "fail"),
    ]
    first, second = read_history(tmp_path).get_requests("payments")
    assert (first.worker, second.worker) == ("w1", "recover1")
    assert (first.method, first.path, first.status) == ("POST", "/charges/123456?retry=1", 201)
    assert first.body == b'{"cents": 5}'
    assert (first.headers["idempotency-key"], first.headers["authorization"]) == ("k1", "***")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if TOKEN.encode() in path.read_bytes()]
    assert "POST /charges/123456?retry=1 [idempotency-key: k1]" in str(result.violations)


@pytest.mark.parametrize("post", [charge_with_requests, charge_with_httpx, charge_with_aiohttp])
def test_dropped_reply_makes_client_send_again(tmp_path, post):
    def charge_until_answered(ctx):
        while not post(ctx.urls["payments"]):
            pass

    scenario = create_scenario(charge_until_answered)
    result = ninelives.explore(scenario, faults="drop-reply", jobs=1, out=tmp_path)
    assert [violation.kind for violation in result.violations] == ["check_charged_once"]
    requests = read_history(tmp_path).get_requests("payments")
    assert [(request.body, request.status) for request in requests] == [(b"ab", 200)] * 2


def test_service_is_new_in_each_trial_and_serves_checks(tmp_path):
    def check_service_counts_this_trial(ctx):
        assert charge(ctx)[0] == len(ctx.history.get_requests("payments")) + 1

    checks = [check_service_counts_this_trial]
    scenario = create_scenario(charge, answer_with_count, checks=checks)
    assert ninelives.explore(scenario, jobs=1, out=tmp_path).verdict == "pass"


def test_app_object_is_found_by_name_in_parallel_jobs(tmp_path):
    def expect_empty_list(ctx):
        assert charge(ctx) == []

    scenario = create_scenario(expect_empty_list, streaming_app, checks=[])
    assert ninelives.explore(scenario, jobs=2, out=tmp_path).verdict == "pass"


def test_service_sleeps_on_the_virtual_clock(tmp_path):
    def measure_request(ctx):
        started_at = time.time()
        urlopen(ctx.urls["payments"]).close()
        assert 3600 <= time.time() - started_at < 3601

    scenario = create_scenario(measure_request, answer_after_an_hour)
    result = ninelives.explore(scenario, faults="none", jobs=1, out=tmp_path)
    assert result.verdict == "pass", result


def test_command_is_a_service(tmp_path):
    def get_listing(ctx):
        assert urlopen(ctx.urls["payments"]).status == 200

    command = [sys.executable, "-m", "http.server", "-b", "127.0.0.1", "-d", "{folder}", "{port}"]
    scenario = create_scenario(get_listing, command)
    result = ninelives.explore(scenario, faults="none", jobs=1, out=tmp_path)
    assert result.verdict == "pass", result


def test_stress_run_records_requests_of_killed_clients(tmp_path):
    def charge_in_loop(ctx):
        connection = HTTPConnection(urlsplit(ctx.urls["payments"]).netloc)
        while ctx.running:
            connection.request("POST", "/charges")
            connection.getresponse().read()

    def check_every_request_is_recorded(ctx):
        assert charge(ctx)[0] - 1 <= len(ctx.history.get_requests("payments"))

    def list_gaps(history):
        return [] if history.get_requests("payments") else ["no request reached the service"]

    worker = Worker(charge_in_loop, lifetime="loop")
    scenario = create_scenario(
        worker, answer_with_count, checks=[check_every_request_is_recorded], gaps=list_gaps
    )
    result = ninelives.run(scenario, faults="kill", duration=1, out=tmp_path)
    assert result.verdict == "pass", result


def test_service_that_fails_to_start_gets_error_with_its_log(tmp_path):
    scenario = create_scenario(charge, ["sh", "-c", "echo no settings; exit 3"])
    with pytest.raises(BadInput, match=r"(?s)payments exited with status 3.*no settings"):
        ninelives.explore(scenario, jobs=1, out=tmp_path)


def test_get_requests_of_wrong_name_is_no_pass(tmp_path):
    scenario = create_scenario(charge, checks=[lambda ctx: not ctx.history.get_requests("pay")])
    result = ninelives.explore(scenario, faults="none", jobs=1, out=tmp_path)
    assert result.verdict == "inconclusive"
    assert "names no HTTP server; this run has payments" in result.reasons[0]


def test_https_is_refused_by_name(tmp_path):
    def connect_with_tls(ctx):
        urlopen(ctx.urls["payments"].replace("http:", "https:"))

    with pytest.raises(BadInput, match="TLS is not supported"):
        ninelives.explore(create_scenario(connect_with_tls), jobs=1, out=tmp_path)
