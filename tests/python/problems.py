"""Seeded problems as NumPy arrays, and the comparison of results with the reference."""

import ml_dtypes
import numpy as np

import reference

# Errors are relative to the size of the terms that were summed.
TOLERANCES = {"bfloat16": 8e-3, "float16": 1e-3, "float32": 1e-5, "float64": 1e-12}
OPTIONS = (
    "bias",
    "mask",
    "causal",
    "window",
    "q_offset",
    "q_positions",
    "q_lengths",
    "kv_lengths",
    "segments",
    "scale",
    "softcap",
    "alibi_slopes",
    "sinks",
    "dropout",
)


def numpy_type(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def problem(
    options=(),
    *,
    seed=0,
    dtype="float32",
    batch=(2,),
    q_len=19,
    kv_len=19,
    heads=4,
    kv_heads=2,
    dim=8,
    v_dim=8,
):
    """The arguments of a call with the named `OPTIONS`. Padding holds NaN."""
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return rng.standard_normal(shape).astype(numpy_type(dtype))

    def integers(low, high, *shape):
        return rng.integers(low, high, (*batch, *shape), np.int32, endpoint=True)

    choices = {
        "bias": {"bias": normal(heads, q_len, kv_len)},
        "mask": {"mask": rng.random((*batch, 1, q_len, kv_len)) < 0.8},
        "causal": {"causal": True},
        "window": {"window": (max(kv_len // 2, 1), 3)},
        "q_offset": {"q_offset": integers(-2, kv_len // 2)},
        "q_positions": {"q_positions": integers(0, kv_len, q_len)},
        "q_lengths": {"q_lengths": integers(q_len // 2, q_len)},
        "kv_lengths": {"kv_lengths": integers(kv_len // 2, kv_len)},
        "segments": {
            "q_segment_ids": np.sort(integers(0, 1, q_len)),
            "kv_segment_ids": np.sort(integers(0, 1, kv_len)),
        },
        "scale": {"scale": -0.7 / dim**0.5},
        "softcap": {"softcap": 2.5},
        "alibi_slopes": {"alibi_slopes": rng.random(heads, np.float32) / 32},
        "sinks": {"sinks": normal(heads).astype("float64" if dtype == "float64" else "float32")},
        "dropout": {
            "dropout": 0.25,
            "seed": int(rng.integers(2**64, dtype=np.uint64)),
            "dropout_origin": (5, 2, 11, 7),
        },
    }
    arguments = {
        "q": normal(*batch, q_len, heads, dim),
        "k": normal(*batch, kv_len, kv_heads, dim),
        "v": normal(*batch, kv_len, kv_heads, v_dim),
    }
    if q_len != kv_len:
        arguments["q_offset"] = kv_len - q_len
    for option in options:
        arguments |= choices[option]
    if "q_positions" in arguments:
        arguments.pop("q_offset", None)
    for name, lengths in (("q", "q_lengths"), ("k", "kv_lengths"), ("v", "kv_lengths")):
        if lengths in arguments:
            padding = np.arange(arguments[name].shape[-3]) >= arguments[lengths][..., None]
            arguments[name][padding] = np.nan
    return arguments


def random_problem(seed, **fixed):
    """Random options, type and sizes; `fixed` overrides those of `problem`'s keywords."""
    rng = np.random.default_rng([seed, 1])
    options = [option for option in OPTIONS if rng.random() < 0.35]
    q_len, kv_len, dim, v_dim = (int(size) for size in rng.integers(1, (150, 150, 70, 70)))
    kv_heads, group = (int(count) for count in rng.integers(1, 4, 2))
    sizes = {
        "dtype": list(TOLERANCES)[seed % len(TOLERANCES)],
        "batch": tuple(int(size) for size in rng.integers(1, 4, rng.integers(3))),
        "q_len": q_len,
        "kv_len": q_len if rng.random() < 0.4 else kv_len,
        "heads": kv_heads * group,
        "kv_heads": kv_heads,
        "dim": dim,
        "v_dim": v_dim,
    }
    return problem(options, seed=seed, **sizes | fixed)


def cotangents(arguments):
    """Seeded (d_out, d_lse)."""
    rng, q = np.random.default_rng(1), arguments["q"]
    *batch, q_len, heads, _ = q.shape
    d_out = rng.standard_normal((*batch, q_len, heads, arguments["v"].shape[-1])).astype(q.dtype)
    d_lse = rng.standard_normal((*batch, heads, q_len))
    return d_out, d_lse.astype(np.float64 if q.dtype == np.float64 else np.float32)


def assert_matches_reference(results, arguments, d_out, d_lse=None):
    """`results` maps "out", "lse" and the names of trainable arguments to NumPy arrays."""
    call = reference.Attention(**arguments)
    exact = {"out": call.out, "lse": call.lse, **call.gradients(d_out, d_lse)}
    magnitudes, q_type = call.magnitudes(d_out, d_lse), arguments["q"].dtype
    assert results
    for name, result in results.items():
        assert result.shape == exact[name].shape, name
        if name == "lse":
            assert result.dtype == (np.float64 if q_type == np.float64 else np.float32)
            bound = 10 * TOLERANCES[result.dtype.name]
            np.testing.assert_allclose(result, exact[name], bound, bound, equal_nan=False)
            continue
        assert result.dtype == (q_type if name == "out" else arguments[name].dtype), name
        tolerance = max(TOLERANCES[q_type.name], TOLERANCES[result.dtype.name])
        error = abs(result.astype(np.float64) - exact[name])
        size = np.maximum(abs(exact[name]), magnitudes[name])
        assert np.linalg.norm(error) <= tolerance * np.linalg.norm(size), name
        assert error.max(initial=0) <= 3 * tolerance * size.max(initial=0), name
