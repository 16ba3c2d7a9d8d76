"""Listing and signalling process trees through handles."""

import errno
import os
import signal
import subprocess

import pytest

from ninelives.crash import linux, process_tree


@pytest.fixture
def process():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process
        process.kill()


def fail_opens(monkeypatch, is_affected, error_number):
    open_descriptor = os.open

    def open_or_fail(path, *args, **kwargs):
        if is_affected(str(path)):
            raise OSError(error_number, os.strerror(error_number))
        return open_descriptor(path, *args, **kwargs)

    monkeypatch.setattr(os, "open", open_or_fail)


@pytest.mark.parametrize(
    ("path_part", "error_number"),
    [
        pytest.param("/children", errno.ENOENT, id="kernel without the children file"),
        pytest.param("/proc/", errno.ENOENT, id="proc not mounted"),
        pytest.param("/children", errno.EMFILE, id="no descriptor left"),
        pytest.param("/task", errno.EACCES, id="access denied"),
    ],
)
def test_unreadable_tree_raises(monkeypatch, process, path_part, error_number):
    handle = process_tree.create_handle(process.pid)
    fail_opens(monkeypatch, lambda path: path_part in path, error_number)
    with pytest.raises(OSError):
        process_tree.list_process_tree(process.pid)
    with pytest.raises(OSError):
        process_tree.kill_tree(handle)


def test_reaped_process_has_empty_tree(process):
    handle = process_tree.create_handle(process.pid)
    process.kill()
    process.wait()
    assert process_tree.list_children(process.pid) == []
    assert process_tree.kill_tree(handle) == [handle]
    assert not handle.is_alive()
    assert not process_tree.create_handle(process.pid).exists()


@pytest.mark.parametrize("has_pidfds", [True, False])
def test_handle_does_not_signal_process_that_reuses_its_pid(monkeypatch, process, has_pidfds):
    def refuse_pidfd(pid):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    if not has_pidfds:
        monkeypatch.setattr(linux, "open_pidfd", refuse_pidfd)
    handle = process_tree.create_handle(process.pid)
    earlier_handle = handle._replace(start_ticks=handle.start_ticks - 1)
    process_tree.kill_tree(earlier_handle)
    assert not earlier_handle.is_alive()
    handle.send_signal(signal.SIGTERM)
    assert process.wait(60) == -signal.SIGTERM
