"""trueattn.jax.attention on one device: values, seeds and bad input."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_steps
import problems
import reference
from trueattn.jax import attention
from trueattn.jax._attention import attend
from trueattn.jax._backends.native import NativeBackend


@pytest.fixture(autouse=True)
def on_device(device):
    with jax.default_device(jax.devices(device)[0]):
        yield


def check(arguments):
    results, _ = jax_steps.run(attention, arguments)
    jax_steps.assert_right(results, arguments)


@pytest.mark.parametrize("seed", range(24))
def test_random_problem(seed):
    check(problems.random_problem(seed))


@pytest.mark.parametrize("dtype", problems.TOLERANCES)
def test_every_option_at_once(dtype):
    check(problems.problem(jax_steps.EVERY_OPTION, dtype=dtype, batch=(2, 1, 3, 2), kv_len=37))


@pytest.mark.parametrize("batch, q_len, kv_len", [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_axes(batch, q_len, kv_len):
    options = ["bias", "sinks", "dropout"]
    check(problems.problem(options, batch=(batch,), q_len=q_len, kv_len=kv_len))


@pytest.mark.parametrize("shape", [(), (19,), (19, 1), (4, 1, 19), (2, 1, 19, 19)])
def test_bias_of_any_broadcast_shape(shape):
    bias = np.random.default_rng(0).standard_normal(shape, np.float32)
    check(problems.problem(dtype="bfloat16") | {"bias": np.asarray(bias)})


def test_keys_shared_by_the_batch():
    arguments = problems.problem(["causal"], batch=(3,))
    check(arguments | {"k": arguments["k"][0], "v": arguments["v"][:1]})


@pytest.mark.parametrize(
    "options",
    [
        {"q_offset": 2**40, "window": (2**40 - 3, None)},
        {"q_offset": np.int64(-3), "causal": True},
        {"kv_lengths": 2**40, "q_lengths": 7},
        {"kv_lengths": -1},
    ],
)
def test_plain_integers_of_any_size(options):
    check(problems.problem() | options)


def dropout_mask(seed, origin=None, run=attention):
    """With equal scores and the identity for v, the output shows the mask."""
    zeros, eye = jnp.zeros((2, 12, 3, 1)), jnp.broadcast_to(jnp.eye(12)[:, None], (12, 3, 12))
    return run(zeros, zeros, eye, dropout=0.5, seed=seed, dropout_origin=origin).swapaxes(1, 2) > 0


BIG = 0xFEDCBA98_76543210
BIG_WORDS = [0xFEDCBA98, 0x76543210]
SEEDS = {
    "int": (lambda: BIG, BIG),
    "NumPy scalar": (lambda: np.uint64(BIG), BIG),
    "0-d NumPy array": (lambda: np.array(BIG, np.uint64), BIG),
    "negative 0-d NumPy array": (lambda: np.array(-2), 2**64 - 2),
    "int32": (lambda: jnp.int32(77), 77),
    "negative int32": (lambda: jnp.int32(-2), 2**64 - 2),
    "uint32": (lambda: jnp.uint32(2**32 - 1), 2**32 - 1),
    "key": (lambda: jax.random.wrap_key_data(jnp.array(BIG_WORDS, "uint32")), BIG),
    "raw key": (lambda: jnp.array(BIG_WORDS, "uint32"), BIG),
    "rbg key": (
        lambda: jax.random.wrap_key_data(jnp.array([1, 2, *BIG_WORDS], "uint32"), impl="rbg"),
        BIG,
    ),
}


@pytest.mark.parametrize("kind", SEEDS)
def test_kinds_of_seed(kind):
    make, number = SEEDS[kind]
    expected = reference.dropout_mask((2, 3, 12, 12), 0.5, number)
    np.testing.assert_array_equal(dropout_mask(make()), expected)


def test_traced_64_bit_seed_and_origin():
    origin = (2**32 + 5, 1, 2**31 + 9, 4)
    with jax.enable_x64(True):
        as_items = jax.jit(dropout_mask)(jnp.uint64(BIG), origin)
        as_array = jax.jit(dropout_mask)(jnp.uint64(BIG), jnp.array(origin))
    expected = reference.dropout_mask((2, 3, 12, 12), 0.5, BIG, origin)
    np.testing.assert_array_equal(as_items, expected)
    np.testing.assert_array_equal(as_array, expected)


def test_shared_dropout_repeats_the_first_head():
    def run(q, k, v, **options):
        return attend({"q": q, "k": k, "v": v, **options}, shared_dropout=True)

    first = reference.dropout_mask((1, 1, 12, 12), 0.5, 3)
    np.testing.assert_array_equal(dropout_mask(3, run=run), np.broadcast_to(first, (2, 3, 12, 12)))


def test_new_offsets_seeds_and_origins_compile_nothing(caplog):
    def compiles(value):
        caplog.clear()
        changing = {"q_offset": value, "seed": value << 40, "dropout_origin": (value, 0, value, 0)}
        with jax.log_compiles():
            attention(**problems.problem(["causal", "dropout"], q_len=2, dim=3) | changing)
        return "Compiling" in caplog.text

    assert [compiles(value) for value in (0, 1, 17)] == [True, False, False]


@pytest.mark.parametrize("half", [lambda: jnp.float32(0.5), lambda: jnp.bfloat16.dtype.type(0.5)])
def test_options_may_be_concrete_arrays(half):
    arguments = problems.problem()
    np.testing.assert_array_equal(
        attention(**arguments, scale=half()), attention(**arguments, scale=0.5)
    )


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    "change, error, words",
    [
        ({"q": None}, TypeError, "q is of type NoneType"),
        ({"q": zeros(19, 8)}, ValueError, r"\bq\b"),
        ({"k": [[1.0]]}, TypeError, "k is of type list"),
        ({"k": zeros(2, 19, 2, 7)}, ValueError, r"\bk\b.*\b7\b"),
        ({"v": zeros(2, 19, 2, 8, dtype=np.float16)}, TypeError, r"\bv\b.*float16"),
        ({"v": zeros(2, 19, 2, 8, dtype=jnp.float8_e4m3fn)}, TypeError, r"\bv\b.*float8"),
        ({"bias": zeros(3, 4, 19, 19)}, ValueError, "bias"),
        ({"bias": np.array("text")}, TypeError, "bias"),
        ({"mask": zeros(19, 19)}, TypeError, "mask"),
        ({"q": zeros(2, 5, 4, 8), "causal": True}, ValueError, "q_offset"),
        ({"q_offset": 1.5}, TypeError, "q_offset"),
        ({"q_offset": 2**63}, ValueError, "q_offset"),
        ({"q_positions": np.full(19, 2**32)}, ValueError, "q_positions.*int32"),
        ({"bias": np.array([np.finfo(float).min])}, ValueError, "bias.*float32"),
        ({"bias": np.float64(-1e300)}, ValueError, "bias.*float32"),
        ({"window": 3}, TypeError, "window"),
        ({"scale": np.inf}, ValueError, "scale"),
        ({"dropout": 0.5}, ValueError, "seed is missing"),
        ({"dropout": 1.0}, ValueError, "dropout is 1"),
        ({"dropout": 0.5, "seed": -1}, ValueError, "seed is -1"),
        ({"dropout": 0.5, "seed": 0.5}, TypeError, "seed is 0.5"),
        ({"dropout": 0.5, "seed": zeros(2, dtype=np.int32)}, ValueError, "seed has shape"),
        ({"dropout": 0.5, "seed": 0, "dropout_origin": (0, 0)}, ValueError, "dropout_origin"),
        ({"dropout": 0.5, "seed": 0, "dropout_origin": zeros(4)}, TypeError, "dropout_origin"),
        ({"return_lse": "yes"}, TypeError, "return_lse"),
    ],
)
def test_bad_input_raises_while_tracing(change, error, words):
    with pytest.raises(error, match=words):
        jax.eval_shape(lambda: attention(**problems.problem() | change))


@pytest.mark.parametrize("name", ["softcap", "dropout", "causal"])
def test_static_options_cannot_be_traced(name):
    with pytest.raises(TypeError, match=name):
        jax.jit(lambda value: attention(**problems.problem(), **{name: value}))(0.5)


@pytest.mark.native
@pytest.mark.parametrize("function", [attention, jax.vmap(attention)], ids=["direct", "mapped"])
def test_symbolic_sizes_are_refused(function):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5, 2, 8"), np.float32)
    with pytest.raises(TypeError, match=r"has shape \(b, 5, 2, 8\).*symbolic"):
        jax.export.export(jax.jit(function))(x, x, x)


def test_a_workspace_sized_for_fewer_threads_is_no_harm_on_the_cpu(monkeypatch):
    monkeypatch.setattr(NativeBackend, "_workspace_bytes", lambda *_: 1)
    with jax.default_device(jax.devices("cpu")[0]):
        check(problems.problem(["bias"], q_len=41))


@pytest.mark.parametrize("names, words", [("q k", "more buffers than names"), ("q k out", "v is")])
def test_a_handler_reports_a_malformed_call(names, words):
    x = zeros(1, 1, 1)
    integers = dict.fromkeys(("flags", "q_offset", "window_left", "window_right"), np.int64(0))
    reals = dict.fromkeys(("scale", "softcap", "dropout"), np.float64(0))
    call = jax.ffi.ffi_call("trueattn_forward", jax.ShapeDtypeStruct(x.shape, x.dtype))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=words):
        call(x, x, names=names, **integers, **reals).block_until_ready()


def test_a_call_imports_no_pytorch():
    program = (
        "import sys, numpy, trueattn.jax; x = numpy.ones((1, 1, 1), 'float32');"
        "assert trueattn.jax.attention(x, x, x) == 1 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)
