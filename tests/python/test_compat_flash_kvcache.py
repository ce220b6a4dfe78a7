"""`flash_attn_with_kvcache` against flash-attn's formula, with rotation by complex numbers."""

import random

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from flash_support import DIM, HEADS, formula, paged, random_options
from trueattn import _native
from trueattn.compat.flash_attn import flash_attn_with_kvcache

LAYOUTS = ["plain", "leftpad", "index", "leftpad index", "leftpad index transposed", "paged"]
ROOM = 40


def turned(x, angles, interleaved):
    """x is (L, H, D), and the angles (L or 1, R / 2)."""
    x, half = x.clone(), angles.shape[1]
    for i in range(half):
        a, b = (2 * i, 2 * i + 1) if interleaved else (i, i + half)
        z = torch.complex(x[..., a], x[..., b]) * torch.exp(1j * angles[:, i, None])
        x[..., a], x[..., b] = z.real, z.imag
    return x


def problem(layout, seed, device="cpu", appends=True):
    """The arguments, and the output, the LSE and the caches that they should give."""
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def draw(*shape):
        return torch.randn(shape, dtype=torch.float64).to(device)

    queries, new = rng.choice([1, 3, 18]), rng.choice([1, 3]) * appends
    filled = [0, rng.randint(1, 20), ROOM - new]
    begins = [rng.randint(0, n) if "leftpad" in layout else 0 for n in filled]
    rows = [3, 0, 2] if "index" in layout else [0, 1, 2]
    q, k, v = draw(3, queries, HEADS, DIM), draw(3, new, 2, DIM), draw(3, new, 2, DIM)
    options = random_options(rng, 3, device)
    arguments = options | {"q": q, "cache_seqlens": torch.tensor(filled, device=device).int()}
    if appends:
        arguments |= {"k": k, "v": v}
    if appends and seed % 3:
        angles, interleaved = draw(ROOM + 18, rng.choice([2, 4])), seed % 3 == 1
        arguments |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        arguments["rotary_interleaved"] = interleaved
        moving = queries if options["causal"] or options["window_size"] != (-1, -1) else 1
        q, k = (
            [turned(x[b], angles[at : at + count], interleaved) for b, at in enumerate(filled)]
            for x, count in ((q, moving), (k, new))
        )
    ks, vs = (
        [torch.cat([draw(filled[b] - begins[b], 2, DIM), x[b]]) for b in range(3)] for x in (k, v)
    )
    if layout == "paged":
        size = rng.choice([2, 7])
        *after, table = paged(ks, vs, size)
        arguments["block_table"] = table
    else:
        after = [draw(4, ROOM, 2, DIM) * torch.nan for _ in range(2)]
        for cache, sequences in zip(after, (ks, vs), strict=True):
            for row, begin, tokens in zip(rows, begins, sequences, strict=True):
                cache[row, begin : begin + len(tokens)] = tokens
    for name, cache in zip(("k_cache", "v_cache"), after, strict=True):
        is_transposed = "transposed" in layout
        before = cache.transpose(1, 2).contiguous().transpose(1, 2) if is_transposed else cache + 0
        for b, at in enumerate(filled):
            for j in range(at, at + new):
                place = (table[b, j // size], j % size) if layout == "paged" else (rows[b], j)
                before[place] = torch.nan
        arguments[name] = before
    if "leftpad" in layout:
        arguments["cache_leftpad"] = torch.tensor(begins, device=device).int()
    if "index" in layout:
        arguments["cache_batch_idx"] = torch.tensor(rows, device=device).int()
    return arguments, [*map(torch.stack, formula(q, ks, vs, **options)), *after]


def assert_right(call, arguments, expected):
    results = [*call(**arguments, return_softmax_lse=True)]
    torch.testing.assert_close(results, expected[:2], rtol=1e-10, atol=1e-10)
    caches = [arguments["k_cache"], arguments["v_cache"]]
    torch.testing.assert_close(caches, expected[2:], rtol=1e-12, atol=1e-12, equal_nan=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(12))
def test_the_results_and_the_cache(layout, seed, device):
    assert_right(flash_attn_with_kvcache, *problem(layout, seed, device, appends=seed < 9))


@pytest.mark.parametrize("layout", [x for x in LAYOUTS if "transposed" not in x])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_kernel_reads_the_callers_cache(layout, autocast, monkeypatch):
    arguments, expected = problem(layout, 0)
    is_float = {x: torch.is_tensor(y) and y.is_floating_point() for x, y in arguments.items()}
    arguments = {x: y.float() if is_float[x] else y for x, y in arguments.items()}
    if autocast:
        arguments["q"] = arguments["q"].bfloat16()
    seen, forward = [], _native.attention_forward
    monkeypatch.setattr(_native, "attention_forward", lambda *x: (seen.append(x[0]), forward(*x)))
    with torch.autocast("cpu", enabled=autocast):
        out, _ = flash_attn_with_kvcache(**arguments, return_softmax_lse=True)
    assert [x.k.data_ptr() for x in seen] == [arguments["k_cache"].data_ptr()]
    assert out.dtype == torch.float32
    if not autocast:
        torch.testing.assert_close(out, expected[0].float())


@pytest.mark.parametrize("layout", ["plain", "leftpad index", "paged"])
def test_compiled(layout):
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    with torch.inference_mode(layout == "paged"):
        arguments, expected = problem(layout, 1)
        assert_right(compiled, arguments, expected)
        arguments["cache_seqlens"][2] += 100
        with pytest.raises(RuntimeError, match="cache_seqlens is negative, or"):
            compiled(**arguments, return_softmax_lse=True)
    torch.testing.assert_close(arguments["k_cache"], expected[2], equal_nan=True)


@pytest.mark.parametrize("as_length", [int, lambda n: torch.tensor([n])], ids=["int", "tensor"])
def test_decoding_gives_the_bits_of_the_whole_pass_without_recompiling(as_length):
    torch.compiler.reset()
    q, k, v = torch.randn(3, 1, 7, 2, DIM).bfloat16()
    whole = flash_attn_with_kvcache(q, k, v, causal=True)
    counter, (k_cache, v_cache) = CompileCounterWithBackend("eager"), torch.zeros(2, *k.shape).to(k)
    step = torch.compile(flash_attn_with_kvcache, backend=counter, fullgraph=True)
    for t in range(7):
        q_t, k_t, v_t = (x[:, t : t + 1].clone() for x in (q, k, v))
        out = step(q_t, k_cache, v_cache, k_t, v_t, cache_seqlens=as_length(t))
        assert torch.equal(out, whole[:, t : t + 1])
    assert counter.frame_count <= 2


def test_vmap_appends_to_each_cache():
    def attend(q, cache, lengths):
        return flash_attn_with_kvcache(q, *cache, q, q, cache_seqlens=lengths)

    q, caches = torch.randn(3, 2, 1, 2, DIM), torch.randn(3, 2, 2, 5, 2, DIM)
    lengths, copies = torch.tensor([[0, 4], [1, 2], [3, 3]]), caches.clone()
    expected = torch.stack([*map(attend, q, copies, lengths)])
    torch.testing.assert_close([torch.vmap(attend)(q, caches, lengths), caches], [expected, copies])


@pytest.mark.parametrize("how", ["eager", "compiled", "vmap"])
def test_a_backward_pass_raises_and_the_cache_joins_no_graph(how):
    def attend(x, cache):
        return x + flash_attn_with_kvcache(x, cache, cache, x, x, cache_seqlens=0)

    x, cache = torch.randn(1, 1, 2, DIM, requires_grad=True), torch.zeros(1, 3, 2, DIM)
    if how == "vmap":
        out = torch.vmap(attend)(x[None], cache[None])[0]
    else:
        compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
        out = (compiled if how == "compiled" else attend)(x, cache)
    torch.testing.assert_close(out, 2 * x)
    assert not cache.requires_grad
    with pytest.raises(NotImplementedError, match="has no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nothing_is_read_back_to_the_host(layout):
    """Fake tensors have no values, so a read would raise."""
    arguments, expected = problem(layout, 1)
    with torch._subclasses.FakeTensorMode() as mode:
        fakes = {x: mode.from_tensor(y) if torch.is_tensor(y) else y for x, y in arguments.items()}
        assert flash_attn_with_kvcache(**fakes).shape == expected[0].shape


ROTARY = dict.fromkeys(("rotary_cos", "rotary_sin"), torch.ones(4, 2))
TABLE = {"block_table": torch.tensor([[0], [1]])}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cache_seqlens": 4}, ValueError, "cache_seqlens is 4"),
        ({"cache_seqlens": torch.tensor([0, 4])}, ValueError, "passes the end of the cache"),
        ({"cache_seqlens": torch.tensor([-1, 0])}, ValueError, "cache_seqlens is negative"),
        ({"cache_seqlens": torch.tensor([1])}, ValueError, r"cache_seqlens has shape \(1,\)"),
        ({"cache_seqlens": torch.ones(2)}, TypeError, "cache_seqlens has type"),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens is None"),
        ({"cache_batch_idx": torch.tensor([0, -1])}, ValueError, "cache_batch_idx holds an index"),
        ({"cache_leftpad": torch.tensor([0, 3])}, ValueError, "cache_leftpad is negative or"),
        ({"block_table": torch.tensor([[0], [2]])}, ValueError, "block_table holds an index"),
        (TABLE | {"cache_leftpad": torch.tensor([0, 0])}, ValueError, "given with block_table"),
        ({"v_cache": torch.ones(1, 1, 4).expand(2, 4, 1, 4)}, ValueError, "v_cache is expanded"),
        ({"alibi_slopes": torch.ones(3)}, ValueError, "alibi_slopes has shape"),
        ({"v": None}, TypeError, "v is of type NoneType"),
        ({"k": torch.ones(1, 1, 1, 4)}, ValueError, r"k has shape \(1, 1, 1, 4\)"),
        ({"v": torch.ones(2, 1, 1, 4).half()}, TypeError, "v has type torch.float16"),
        (ROTARY | {"k": None, "v": None}, ValueError, "without k and v"),
        (ROTARY | {"rotary_sin": None}, TypeError, "rotary_sin is of type NoneType"),
        (dict.fromkeys(ROTARY, torch.ones(2, 2)), ValueError, "rotary_cos has no row"),
        (dict.fromkeys(ROTARY, torch.ones(4, 3)), ValueError, "half of the head size 4"),
    ],
)
def test_refusals_name_the_argument_and_leave_the_cache(changes, error, message):
    cache = torch.zeros(2, 4, 1, 4)
    arguments = dict.fromkeys("qkv", torch.ones(2, 1, 1, 4)) | {"cache_seqlens": 2}
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(**arguments | {"k_cache": cache, "v_cache": cache} | changes)
    assert not cache.any()
