"""Long stress runs, and installation from a wheel and from Git."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from ninelives.harness.storage.history_files import read_history

pytestmark = pytest.mark.soak


def find_processes(marker):
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if any(marker in text for text in (process.cwd(), *process.cmdline())):
                yield process


def test_ten_minute_stress_run_leaks_no_memory_descriptors_or_processes(tmp_path):
    (temp := tmp_path / "temp").mkdir()
    arguments = ["run", "--store", "redis", "--faults", "kill,pause,drop-reply,skew", "--json"]
    run = psutil.Popen(
        [
            sys.executable,
            "-m",
            "ninelives",
            *arguments,
            "--duration",
            "600",
            "--out",
            tmp_path / "run",
        ],
        env=os.environ | {"TMPDIR": str(temp)},
        cwd=temp,
        stdout=subprocess.PIPE,
    )
    samples = []
    shared_memory = set()
    last_sample_at = time.monotonic() + 560
    while time.monotonic() < last_sample_at:
        time.sleep(10)
        fork_servers = run.children()
        owners = [run, *fork_servers]
        rss_bytes = sum(process.memory_info().rss for process in owners)
        samples.append((rss_bytes, sum(process.num_fds() for process in owners)))
        for process in run.children(recursive=True):
            with suppress(psutil.Error):
                paths = (region.path for region in process.memory_maps())
                shared_memory.update(
                    path for path in paths if path.startswith(("/dev/shm", "/SYSV"))
                )
    result = json.loads(run.communicate()[0])
    print(result["stats"], result["reasons"], samples[5], samples[-1])
    assert result["verdict"] == "pass", result
    assert result["stats"]["kills"] >= 5000
    early_bytes, early_descriptors = samples[5]
    late_bytes, late_descriptors = samples[-1]
    assert late_bytes < 1.1 * early_bytes
    assert late_descriptors < early_descriptors + 30  # Each fault opens a few for a moment.
    assert not (shared_memory or list(temp.iterdir()) or list(find_processes(str(temp))))


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_run_on_full_disk_is_inconclusive_with_readable_history(cli, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk], check=True)
    try:
        run = cli("run", "--duration", 120, "--out", disk / "run")
        assert run.returncode == 3
        assert "Traceback" not in run.stderr
        assert "full" in run.stdout or "No space" in run.stdout
        assert len(read_history(disk / "run").operations) > 1000
        assert cli("check", disk / "run").returncode == 3
        assert cli("report", disk / "run", "--out", "report.html").returncode == 0
    finally:
        subprocess.run(["umount", disk], check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_cli_runs_when_installed_outside_the_checkout(root, tmp_path, source):
    def run(*argv):
        subprocess.run(argv, cwd=tmp_path, check=True)

    run(sys.executable, "-m", "venv", "venv")
    pip, ninelives = (Path(tmp_path, "venv", "bin", name) for name in ("pip", "ninelives"))
    if source == "wheel":
        run(pip, "wheel", "--quiet", "--no-deps", root)
    run(pip, "install", "--quiet", next(tmp_path.glob("*.whl"), f"git+{root.as_uri()}"))
    run(ninelives, "run", "--duration", "1")
    run(ninelives, "testbed", "validate")


# A child's ru_maxrss starts at its parent's, so the parent must be smaller than pytest.
MEASURE_CHILD = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "ninelives", *sys.argv[1:]], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure_peak_kilobytes(*arguments):
    """Return the largest resident set of the command or of any descendant that was waited for."""
    return int(subprocess.check_output([sys.executable, "-c", MEASURE_CHILD, *map(str, arguments)]))


@pytest.mark.parametrize("store", ["redis", "sqlite", "postgres"])
@pytest.mark.parametrize("name", ["lease", "runtime"])
def test_tenfold_duration_takes_at_most_one_and_a_half_times_the_memory(tmp_path, name, store):
    peaks = {}
    for duration in (6, 60):
        out = tmp_path / str(duration)
        options = ("--store", store, "--duration", duration, "--out", out)
        peaks["run", duration] = measure_peak_kilobytes("run", name, *options)
        peaks["check", duration] = measure_peak_kilobytes("check", out)
    print(peaks)
    assert peaks["run", 60] <= 1.5 * peaks["run", 6]
    assert peaks["check", 60] <= 1.5 * peaks["check", 6]


def test_thirty_minutes_pass_within_500_mb_at_steady_fault_rate(tmp_path):
    options = ("--store", "redis", "--duration", 1800, "--out", tmp_path)
    peak_kilobytes = measure_peak_kilobytes("run", "lease", *options)
    history = read_history(tmp_path)
    end_ns = history.events[-1].time_ns + 1
    counts = Counter((event.kind, event.time_ns * 6 // end_ns) for event in history.events)
    print(peak_kilobytes, sorted(counts.items()))
    assert peak_kilobytes < 500_000
    for fault in history.header.faults:
        counts_per_sixth = [counts[fault, index] for index in range(6)]
        assert min(counts_per_sixth) > 0.7 * max(counts_per_sixth), fault
