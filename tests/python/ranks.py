"""A few processes that form a gloo or NCCL group on loopback, and run functions together."""

import datetime
import functools
import multiprocessing.connection
import os
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

# Only a hang takes this long.
PATIENCE = {"gloo": datetime.timedelta(minutes=5), "nccl": datetime.timedelta(minutes=2)}


def own_device():
    """Where the tensors of the calling rank belong."""
    is_nccl = dist.get_backend() == "nccl"
    return torch.device("cuda", dist.get_rank()) if is_nccl else torch.device("cpu")


@functools.cache
def meshes(dimensions):
    """Meshes of all ranks. Two ranks can fill only one dimension of two, so each gets its turn."""
    count = dist.get_world_size()
    shapes = [(count,)] if dimensions == 1 else [(2, 2)] if count == 4 else [(2, 1), (1, 2)]
    names = ("data", "model")[:dimensions]
    return [init_device_mesh(own_device().type, shape, mesh_dim_names=names) for shape in shapes]


def _serve(rank, count, backend, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # Each test compiles the same two functions for other arguments.
    torch._dynamo.config.recompile_limit = 64
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{store}", PATIENCE[backend], count, rank)
    while job := connection.recv():
        try:
            job()
            if backend == "nccl":
                torch.cuda.synchronize()  # A fault or a hang belongs to the test that queued it.
            connection.send(None)
        except (Exception, pytest.fail.Exception):
            connection.send(f"rank {rank}: {traceback.format_exc()}")


class Ranks:
    """Starts its processes when needed, and anew after a failure, which may leave some waiting."""

    def __init__(self, count, backend, make_folder):
        self._count, self._backend, self._make_folder = count, backend, make_folder
        self._processes, self._connections = [], []

    def _start(self):
        if self._backend == "nccl":
            # An import may start the CUDA driver, which does not survive a fork.
            context = multiprocessing.get_context("spawn")
        else:
            # The server imports PyTorch once for all ranks.
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor", "pytest"])
        store = self._make_folder() / "store"
        for rank in range(self._count):
            ours, theirs = context.Pipe()
            arguments = rank, self._count, self._backend, store, theirs
            process = context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._connections.append(ours)

    def run(self, function, *arguments):
        """Calls `function(*arguments)`, all of which must pickle, on every rank."""
        job = functools.partial(function, *arguments)
        if not self._processes:
            self._start()
        try:
            for connection in self._connections:
                connection.send(job)
            busy = list(self._connections)
            while busy:
                ready = multiprocessing.connection.wait(
                    busy, PATIENCE[self._backend].total_seconds()
                )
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
