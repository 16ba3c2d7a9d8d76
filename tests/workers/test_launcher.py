"""The pool of preforked workers, and their control block."""

import os
import sys
from contextlib import closing

from ninelives.workers import main, serialization
from ninelives.workers.context import WorkerConfig
from ninelives.workers.control_block import MAX_WORKERS, ControlBlock
from ninelives.workers.fork_server.client import ForkServer
from ninelives.workers.launcher import PreforkPool


def test_pool_preloads_structlog_only_after_worker_has_used_logger(tmp_path):
    def write_log(ctx):
        ctx.log.info("started")

    def exit_with_preload_state(ctx):
        is_preloaded = "structlog" in sys.modules
        write_log(ctx)
        os._exit(int(is_preloaded))

    path = tmp_path / "control-block"
    request = main.StartRequest(WorkerConfig(worker="w1"), {}, None, reuse_process=False)
    exit_codes = []
    with ForkServer() as server, closing(PreforkPool(server, ControlBlock(path))) as pool:
        functions = serialization.serialize({"w1": exit_with_preload_state})
        server.call(main.load_workers, functions, path)
        for _ in range(2):
            with closing(pool.acquire(request, exit_with_preload_state, {})) as process:
                process.send_start_request()
                exit_codes.append(process.child.wait(60))
    assert exit_codes == [0, 1]


def test_control_block_shares_fields_and_reset_keeps_only_uses_logger(tmp_path):
    writer = ControlBlock(tmp_path / "control-block")
    reader = ControlBlock(tmp_path / "control-block")
    armed_view = reader.get_armed_failpoint_view(MAX_WORKERS)

    def read_fields():
        return reader.is_running, reader.advance_ms, reader.get_skew_ms(MAX_WORKERS), armed_view[0]

    writer.is_running = True
    writer.uses_logger = True
    writer.advance_ms = 2
    writer.set_skew_ms(MAX_WORKERS, -3)
    writer.set_armed_failpoint_id(MAX_WORKERS, 4)
    assert read_fields() == (True, 2, -3, 4)
    assert not any(reader.reached_failpoints)
    writer.reset()
    assert read_fields() == (False, 0, 0, 0)
    assert reader.uses_logger
