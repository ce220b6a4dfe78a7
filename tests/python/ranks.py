"""A few processes that form a gloo group on loopback, and run functions together."""

import datetime
import multiprocessing.connection
import os
import traceback

import pytest
import torch
import torch.distributed as dist

# Only a hang takes this long.
PATIENCE = datetime.timedelta(minutes=5)


def _serve(rank, count, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", PATIENCE, count, rank)
    while job := connection.recv():
        try:
            torch.compiler.reset()  # Earlier tests' shapes must not turn this one's dynamic.
            job()
            connection.send(None)
        except (Exception, pytest.fail.Exception):
            connection.send(f"rank {rank}: {traceback.format_exc()}")


class Ranks:
    """Starts its processes when needed, and anew after a failure, which may leave some waiting."""

    def __init__(self, count, make_folder):
        self._count, self._make_folder = count, make_folder
        self._processes, self._connections = [], []

    def _start(self):
        # The server imports PyTorch once for all ranks.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor", "pytest"])
        store = self._make_folder() / "store"
        for rank in range(self._count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self._count, store, theirs))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._connections.append(ours)

    def run(self, job):
        """Calls `job`, which must pickle, on every rank."""
        if not self._processes:
            self._start()
        try:
            for connection in self._connections:
                connection.send(job)
            busy = list(self._connections)
            while busy:
                ready = multiprocessing.connection.wait(busy, PATIENCE.total_seconds())
                assert ready, "a rank hangs"
                for connection in ready:
                    busy.remove(connection)
                    if failure := connection.recv():
                        pytest.fail(failure, pytrace=False)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._connections = [], []
