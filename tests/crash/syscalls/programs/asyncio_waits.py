"""Runs each kind of wait that asyncio has."""

import asyncio
import signal
import socket
import time

from events import LONG_SECONDS, UNIT_SECONDS, read_clocks, report_event, report_start_and_end


async def check_wait(name, wait, wake):
    """Let `wait` time out, and then end a second wait with `wake`."""
    start = read_clocks()
    try:
        async with asyncio.timeout(2 * UNIT_SECONDS):
            await wait()
    except TimeoutError:
        report_event(f"{name}: timeout", 2, start)
    start = read_clocks()
    waiter = asyncio.create_task(asyncio.wait_for(wait(), LONG_SECONDS))
    await asyncio.sleep(UNIT_SECONDS)
    report_event(f"{name}: waking", 1, start)
    wake()
    report_event(f"{name}: {await waiter}", 1, start)


async def check_timers():
    loop = asyncio.get_running_loop()
    start = read_clocks()
    start_seconds = loop.time()
    for units in (3, 1, 2):
        loop.call_at(start_seconds + units * UNIT_SECONDS, report_event, "call_at", units, start)
    loop.call_later(UNIT_SECONDS, report_event, "cancelled timer", 1, start).cancel()
    await asyncio.sleep(4 * UNIT_SECONDS)
    report_event("sleep", 4, start)
    start = read_clocks()
    await asyncio.to_thread(time.sleep, UNIT_SECONDS)
    report_event("to_thread", 1, start)
    start = read_clocks()
    alarm = asyncio.Event()
    loop.add_signal_handler(signal.SIGALRM, alarm.set)
    signal.setitimer(signal.ITIMER_REAL, UNIT_SECONDS)
    await alarm.wait()
    report_event("signal handler", 1, start)


async def check_locks():
    event = asyncio.Event()
    await check_wait("Event", event.wait, event.set)
    lock = asyncio.Lock()
    await lock.acquire()
    await check_wait("Lock", lock.acquire, lock.release)
    items = asyncio.Queue()
    await check_wait("Queue", items.get, lambda: items.put_nowait("item"))


async def check_stream():
    client, server = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=client)
    await check_wait("stream", reader.readline, lambda: server.send(b"line\n"))
    writer.close()


async def check_child():
    child = await asyncio.create_subprocess_exec("sleep", str(2 * LONG_SECONDS))
    await check_wait("child", child.wait, child.kill)


with report_start_and_end():
    for check in (check_timers, check_locks, check_stream, check_child):
        asyncio.run(check())
