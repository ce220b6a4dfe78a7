"""Fixtures for all Python tests. `reference` and `problems` hold the float64 oracle."""

import functools
import os

import pytest

# JAX must leave GPU memory to PyTorch, which runs in the same process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# The reference's matrices are small, and several ranks run it at once.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
pytest.register_assert_rewrite("problems")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on each back end. `-m gpu` selects the CUDA half."""
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") is None:
        return
    from trueattn import _arguments, _native

    try:
        _native.describe_device(_arguments.CUDA, 0)
    except RuntimeError as error:
        pytest.skip(f"no usable GPU: {error}")


@pytest.fixture(scope="session")
def on_four_ranks(tmp_path_factory):
    """Runs `function(*arguments)` on each rank of a gloo group."""
    from ranks import Ranks

    ranks = Ranks(4, lambda: tmp_path_factory.mktemp("ranks"))
    yield lambda function, *arguments: ranks.run(functools.partial(function, *arguments))
    ranks.stop()
