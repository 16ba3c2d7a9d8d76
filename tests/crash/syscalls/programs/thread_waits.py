"""Runs each kind of blocking wait of Python's standard library."""

import multiprocessing
import os
import queue
import sched
import select
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import Future

from events import LONG_SECONDS, check_wait, report_start_and_end


def sleep_until_wall_deadline(timeout_seconds):
    scheduler = sched.scheduler(time.time)
    scheduler.enterabs(time.time() + timeout_seconds, 0, lambda: None)
    scheduler.run()


def run_timer(timeout_seconds):
    timer = threading.Timer(timeout_seconds, lambda: None)
    timer.start()
    timer.join()


def check_locks():
    lock = threading.Lock()
    lock.acquire()
    check_wait("Lock", lambda timeout: lock.acquire(timeout=timeout), lock.release)
    event = threading.Event()
    check_wait("Event", event.wait, event.set)
    for semaphore in (threading.Semaphore(0), multiprocessing.get_context("fork").Semaphore(0)):
        name = f"{type(semaphore).__module__}.Semaphore"
        check_wait(name, lambda timeout, s=semaphore: s.acquire(timeout=timeout), semaphore.release)
    for items in (queue.Queue(), queue.SimpleQueue()):
        check_wait(
            type(items).__name__,
            lambda timeout, items=items: items.get(timeout=timeout),
            lambda items=items: items.put("item"),
        )
    future = Future()
    check_wait("Future", future.result, lambda: future.set_result("result"))


def check_condition():
    condition = threading.Condition()
    items = []

    def wait_for_item(timeout_seconds):
        with condition:
            return condition.wait_for(lambda: items, timeout_seconds)

    def add_item():
        with condition:
            items.append("item")
            condition.notify()

    check_wait("Condition", wait_for_item, add_item)


def check_descriptors():
    listener = socket.create_server(("127.0.0.1", 0))
    client = socket.create_connection(listener.getsockname())
    server, _ = listener.accept()
    poll = select.poll()
    poll.register(client, select.POLLIN)
    epoll = select.epoll()
    epoll.register(client, select.EPOLLIN)

    def receive(timeout_seconds):
        client.settimeout(timeout_seconds)
        return client.recv(1)

    waits = {
        "select": lambda timeout: select.select([client], [], [], timeout)[0] and client.recv(1),
        "poll": lambda timeout: poll.poll(timeout * 1000) and client.recv(1),
        "epoll": lambda timeout: epoll.poll(timeout) and client.recv(1),
        "socket": receive,
    }
    for name, wait in waits.items():
        check_wait(name, wait, lambda: server.send(b"."))


def check_sigtimedwait():
    def wait_for_signal(timeout_seconds):
        # After EINTR past the deadline, Python returns an uninitialized struct instead of None.
        info = signal.sigtimedwait([signal.SIGUSR1], timeout_seconds)
        return bool(info) and (info.si_signo, info.si_pid) == (signal.SIGUSR1, os.getpid())

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    check_wait("sigtimedwait", wait_for_signal, lambda: os.kill(os.getpid(), signal.SIGUSR1))


def sleep_in_fork(duration_seconds):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[duration_seconds])
    child.start()
    child.join(LONG_SECONDS)
    return child.exitcode


def check_children():
    check_wait("fork", sleep_in_fork)
    check_wait("fork and exec", lambda duration: subprocess.call(["sleep", str(duration)]))
    child = subprocess.Popen(["sleep", str(2 * LONG_SECONDS)], stdout=subprocess.PIPE)
    check_wait("Popen.wait", child.wait)  # It may poll every 50 ms, so only its timeout is exact.
    check_wait("Popen.communicate", lambda timeout: child.communicate(None, timeout), child.kill)


with report_start_and_end():
    check_wait("sleep", time.sleep)
    check_wait("wall-clock deadline", sleep_until_wall_deadline)
    check_wait("Timer", run_timer)
    check_locks()
    check_condition()
    check_descriptors()
    check_sigtimedwait()
    check_children()
