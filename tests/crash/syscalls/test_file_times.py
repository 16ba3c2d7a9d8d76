"""The timestamps of files agree with the virtual clock."""

import json

import pytest

# Each read of the clock, and each stat, adds a microsecond.
TOLERANCE_SECONDS = 0.01


def assert_seconds(output, expected_seconds):
    seconds = list(map(float, output.split()))
    assert seconds == pytest.approx(expected_seconds, abs=TOLERANCE_SECONDS)


def test_file_age_grows_with_virtual_time(driver):
    output = driver.run_python("""
        time.sleep(500)
        os.system("touch first; sleep 1000; touch second; sleep 2000")
        for name in ("first", "second", "."):
            status = os.stat(name)
            print(time.time() - status.st_mtime, time.time() - status.st_ctime)
    """)
    assert_seconds(output, [3000, 3000, 2000, 2000, 2000, 2000])


def test_write_to_open_file_gets_time_of_write(driver):
    output = driver.run_python("""
        start = time.time()
        descriptor = os.open("file", os.O_CREAT | os.O_WRONLY)
        for _ in range(3):
            time.sleep(1000)
            os.write(descriptor, b".")
            print(os.fstat(descriptor).st_mtime - start)
    """)
    assert_seconds(output, [1000, 2000, 3000])


def test_file_older_than_clock_keeps_its_timestamp(tmp_path, driver):
    (tmp_path / "old").touch()
    output = driver.run_python("""
        time.sleep(1000)
        open("new", "w").close()
        print(os.stat("old").st_mtime_ns)
    """)
    assert int(output) == (tmp_path / "old").stat().st_mtime_ns


@pytest.mark.parametrize("offset_seconds", [-5000, -1000, 0, 5000])
def test_explicit_timestamp_is_read_back_unchanged(driver, offset_seconds):
    """An offset of -1000 s gives about the real time, which the kernel gives to other files."""
    output = driver.run_python(f"""
        open("file", "w").close()
        time.sleep(1000)
        timestamp_ns = time.time_ns() + {offset_seconds} * 10**9
        os.utime("file", ns=(timestamp_ns - 1, timestamp_ns))
        time.sleep(1000)
        status = os.stat("file")
        print(status.st_atime_ns - timestamp_ns, status.st_mtime_ns - timestamp_ns)
    """)
    assert output == "-1 0\n"


def test_utime_without_timestamp_sets_virtual_time(tmp_path, driver):
    (tmp_path / "file").touch()
    output = driver.run_python("""
        time.sleep(1000)
        os.utime("file")
        time.sleep(2000)
        print(time.time() - os.stat("file").st_mtime)
    """)
    assert_seconds(output, [2000])


@pytest.mark.parametrize(("times", "is_write"), [((1, 1), False), (None, True)])
def test_utime_of_unlinked_file_is_a_write_only_without_timestamps(driver, times, is_write):
    driver.run_python(f"""
        import tempfile
        descriptor, path = tempfile.mkstemp(dir=".")
        os.unlink(path)
        os.utime(descriptor, {times})
    """)
    assert driver.clock.read_snapshot(0).has_written_files == is_write


def test_statx_gives_node_virtual_timestamps(driver, find_program):
    source = """
        const fs = require("node:fs");
        const { setTimeout: sleep } = require("node:timers/promises");
        (async () => {
          await sleep(500_000);
          fs.writeFileSync("file", "");
          await sleep(1_000_000);
          await fs.promises.appendFile("file", ".");
          await sleep(2_000_000);
          const statuses = [fs.statSync("file"), await fs.promises.stat("file")];
          const timestamps = statuses.flatMap((status) => [status.mtimeMs, status.ctimeMs]);
          console.log(JSON.stringify(timestamps.map((ms) => (Date.now() - ms) / 1000)));
        })();
    """
    output = driver.run_until_exit(driver.start_command(find_program("node"), "-e", source))
    assert json.loads(output) == pytest.approx([2000] * 4, abs=TOLERANCE_SECONDS)
