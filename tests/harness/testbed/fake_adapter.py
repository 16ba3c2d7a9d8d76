"""An adapter for the runner's tests. A scenario's `behavior` parameter selects its defects."""

import json
import os
import signal
import sys
import time
from pathlib import Path

IMPLEMENTATION = {"id": "fake", "name": "Fäke", "version": "1", "x-args": sys.argv[1:-1]}
COMMON_FIELDS = {"protocol_version": os.environ["MDBASE_TESTBED_PROTOCOL_VERSION"]}


def spawn_daemon(path):
    """Fork a grandchild that has its own session, ignores SIGTERM and keeps our streams open."""
    if child_pid := os.fork():
        os.waitpid(child_pid, 0)
        return
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if daemon_pid := os.fork():
        Path(f"{path}.new").write_text(str(daemon_pid))
        Path(f"{path}.new").rename(path)
    else:
        time.sleep(300)
    os._exit(0)


def apply_behavior(behavior, scenario, transcript):
    expected = scenario["expect"]["entries"]
    entry = transcript["entries"][0]
    match behavior.split():
        case ["echo"]:
            transcript["entries"] = expected
        case ["echo", key]:
            entry[key] = expected[0][key]
        case ["assert"]:
            assert transcript["entries"] == expected, "not as expected"
        case ["set", key, value]:
            transcript[key] = json.loads(value)
        case ["rename"]:
            IMPLEMENTATION["version"] = "2"
        case ["print", text]:
            print(text)
        case ["exit", status]:
            print("\x1b[2Jdisk error", file=sys.stderr, flush=True)
            os._exit(int(status))
        case ["kill"]:
            os.killpg(0, signal.SIGKILL)
        case ["write-forever", stream]:
            while True:
                os.write(int(stream), b"x" * 65536)
        case ["log-verbosely"]:
            sys.stderr.write("log\n" * 100_000)
        case ["daemon", path]:
            spawn_daemon(path)
        case ["brief-child"]:
            if os.fork() == 0:
                time.sleep(0.05)
                os._exit(0)
        case ["hang"]:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit("received SIGTERM"))
            time.sleep(300)
        case ["touch", path]:
            Path(path).touch()
        case ["await", path]:
            while not Path(path).exists():
                time.sleep(0.01)


def run_scenario(scenario):
    facts = scenario["parameters"].get("facts", {"n": 1})
    entry = {"sequence": 1.0, "phase": "act", "actor": "me", "operation": "do.it"}
    transcript = COMMON_FIELDS | {
        "kind": "mdbase.testbed.transcript",
        "scenario_id": scenario["id"],
        "implementation": IMPLEMENTATION,
        "entries": [entry | {"outcome": "succeeded", "facts": facts}],
    }
    for behavior in scenario["parameters"]["behavior"].split("; "):
        apply_behavior(behavior, scenario, transcript)
    return transcript


def describe_adapter():
    return COMMON_FIELDS | {
        "kind": "mdbase.testbed.adapter",
        "implementation": IMPLEMENTATION,
        "profiles": [],
        "roles": [],
        "scenarios": [f"case.{letter}" for letter in "abcdefghijklmnop"],
    }


if __name__ == "__main__":
    response = (
        run_scenario(json.loads(input())["scenario"])
        if sys.argv[-1] == "run"
        else describe_adapter()
    )
    print(json.dumps(response))
