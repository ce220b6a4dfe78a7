"""The CUDA runtime under PyTorch: compiling, the cache, graphs, threads and several GPUs."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import problems
import trueattn
from torch_support import assert_same_bits, check, differentiate, to_torch
from trueattn.torch import attention

pytestmark = pytest.mark.gpu
OPTIONS = ("bias", "causal", "dropout")


def make_problem(seed=0, length=200):
    sizes = {"q_len": length, "kv_len": length, "dim": 64, "v_dim": 64}
    return problems.problem(OPTIONS, seed=seed, dtype="bfloat16", **sizes)


def make_step(arguments, device="cuda"):
    cotangents = to_torch(problems.cotangents(arguments), device)
    return functools.partial(differentiate, attention, to_torch(arguments, device), *cotangents)


def cached_kernels():
    folder = Path(os.environ["TRUEATTN_CACHE_DIR"])
    return {path.name: path.stat().st_ino for path in folder.glob("*.cubin")}


@pytest.fixture
def in_new_process(tmp_path, monkeypatch):
    """Calls a function where no kernel is loaded. The calls share a cache that starts empty."""
    monkeypatch.setenv("TRUEATTN_CACHE_DIR", str(tmp_path))

    def call(function):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function).result()

    return call


def check_one_problem():
    check(attention, make_problem(), "cuda")
    return cached_kernels()


def test_a_second_process_compiles_only_what_is_damaged(in_new_process, tmp_path):
    first = in_new_process(check_one_problem)
    damaged = min(first)
    (tmp_path / damaged).write_bytes(b"\x7fELF")
    second = in_new_process(check_one_problem)
    assert second.keys() == first.keys()
    assert [name for name in first if second[name] != first[name]] == [damaged]


def check_new_lengths():
    first = check_one_problem()
    for seed, length in enumerate((136, 256, 392, 1000), 1):
        check(attention, make_problem(seed, length), "cuda")
    assert first and cached_kernels() == first


def test_a_new_length_or_seed_compiles_nothing(in_new_process):
    in_new_process(check_new_lengths)


def capture_the_first_call():
    step = make_step(make_problem())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    assert cached_kernels()
    for _ in range(2):
        step.args[1]["q"].normal_()
        graph.replay()
        assert_same_bits(results, step())


def test_a_graph_captures_a_call_that_must_compile(in_new_process):
    in_new_process(capture_the_first_call)


def run_threads_on_every_gpu():
    devices = [f"cuda:{index % torch.cuda.device_count()}" for index in range(8)]
    steps = [make_step(make_problem(seed), device) for seed, device in enumerate(devices)]
    for device in devices:
        torch.cuda.synchronize(device)

    def run_on_a_new_stream(step, device):
        with torch.cuda.stream(stream := torch.cuda.Stream(device)):
            results = [step() for _ in range(5)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(len(steps)) as pool:
        runs = list(pool.map(run_on_a_new_stream, steps, devices))
    for step, results in zip(steps, runs, strict=True):
        assert_same_bits(results, [step()] * len(results))
    assert torch.cuda.current_device() == 0


def test_threads_streams_and_gpus_share_one_process(in_new_process):
    in_new_process(run_threads_on_every_gpu)


def test_a_thread_that_has_never_used_cuda():
    arguments = to_torch(make_problem(), "cuda")
    expected = attention(**arguments)
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(attention, **arguments).result(), expected)


def test_bits_repeat_while_other_work_competes_for_the_gpu():
    step = make_step(make_problem(length=2048))
    expected, busy, stream = step(), torch.ones(4096, 4096, device="cuda"), torch.cuda.Stream()
    for products in range(10):
        with torch.cuda.stream(stream):
            for _ in range(products):
                busy @ busy
        assert_same_bits(step(), expected)
    stream.synchronize()


def families_of_a_step():
    before = trueattn.call_counts()
    check(attention, make_problem(), "cuda")
    return set(trueattn.call_counts() - before)


def test_the_portable_kernels_can_be_forced(monkeypatch):
    monkeypatch.setenv("TRUEATTN_CUDA_PORTABLE", "1")
    assert families_of_a_step() == {"cuda/portable"}


def test_a_hopper_gpu_takes_its_own_kernels(monkeypatch):
    monkeypatch.delenv("TRUEATTN_CUDA_PORTABLE", raising=False)
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    assert families_of_a_step() == {"cuda/hopper" if is_hopper else "cuda/portable"}
