"""Fixtures for all Python tests. `reference` and `problems` hold the float64 oracle."""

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


def pytest_addoption(parser):
    parser.addoption(
        "--two-cpus-as-gpus",
        action="store_true",
        help="rehearse the tests of several GPUs as they run on two, with CPUs in their place",
    )
    parser.addoption("--jax-backend", help="run the tests inside trueattn.jax.use_backend(NAME)")


@pytest.fixture(autouse=True)
def jax_backend(request):
    name = request.config.getoption("jax_backend")
    if name is None or request.node.get_closest_marker("native"):
        yield
        return
    import trueattn.jax

    with trueattn.jax.use_backend(name):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") is None:
        return
    needs_several = {"on_ranks", "on_gpu_ranks", "make_mesh", "make_grid"} & set(item.fixturenames)
    if needs_several and item.config.getoption("two_cpus_as_gpus"):
        return
    from trueattn import _arguments, _native

    try:
        _native.describe_device(_arguments.CUDA, 0)
    except RuntimeError as error:
        pytest.skip(f"no usable GPU: {error}")


def gpus_to_use(count):
    """Four if there are that many, else two."""
    if count < 2:
        pytest.skip(f"needs two GPUs, and there is {count or 'none'}")
    return 4 if count >= 4 else 2


@pytest.fixture(scope="session")
def on_four_ranks(tmp_path_factory):
    """Runs `function(*arguments)` on each rank of a gloo group."""
    from ranks import Ranks

    ranks = Ranks(4, "gloo", lambda: tmp_path_factory.mktemp("ranks"))
    yield ranks.run
    ranks.stop()


@pytest.fixture(scope="session")
def on_gpu_ranks(pytestconfig, tmp_path_factory):
    """The same for an NCCL group, with a GPU for each rank."""
    import torch

    from ranks import Ranks

    if pytestconfig.getoption("two_cpus_as_gpus"):
        count, backend = 2, "gloo"
    else:
        count, backend = gpus_to_use(torch.cuda.device_count()), "nccl"
        if not torch.distributed.is_nccl_available():
            pytest.skip("this PyTorch has no NCCL")
    ranks = Ranks(count, backend, lambda: tmp_path_factory.mktemp("ranks"))
    yield ranks.run
    ranks.stop()


@pytest.fixture
def on_ranks(request, device):
    """Runs a test on four gloo ranks, and on two or four GPUs."""
    return request.getfixturevalue("on_four_ranks" if device == "cpu" else "on_gpu_ranks")


def jax_devices(config, platform):
    import jax

    if platform == "cpu":
        return jax.devices("cpu")[:4]
    if config.getoption("two_cpus_as_gpus"):
        return jax.devices("cpu")[:2]
    try:
        gpus = jax.devices("cuda")
    except RuntimeError as error:
        pytest.skip(f"JAX has no CUDA plugin: {error}")
    return gpus[: gpus_to_use(len(gpus))]


@pytest.fixture
def make_mesh(pytestconfig, device):
    """Makes JAX meshes of CPUs, and of GPUs. On two GPUs, a longer axis shrinks to 2."""
    import jax

    from jax_steps import Meshes

    devices = jax_devices(pytestconfig, device)
    with jax.default_device(devices[0]):
        yield Meshes(devices)


@pytest.fixture(
    params=["cpu", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("cuda", "cuda-last-axis"))]
)
def make_grid(request):
    """`make_mesh` for several axes. Two GPUs go to the first axis, and in another run the last."""
    import jax

    from jax_steps import Meshes

    platform, _, last_axis = request.param.partition("-")
    devices = jax_devices(request.config, platform)
    if last_axis and len(devices) == 4:
        pytest.skip("four GPUs fill both axes in one run")
    with jax.default_device(devices[0]):
        yield Meshes(devices, last_axis_first=bool(last_axis))
