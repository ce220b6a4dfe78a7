"""The TransformerEngine drop-in against its formula in float64, with the mask written out."""

import enum
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import reference
from jax_steps import QUICK_COMPILE, count_passes
from trueattn.compat import transformer_engine as te
from trueattn.compat.transformer_engine import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVLayout,
    SequenceDescriptor,
    fused_attn,
)

HEADS, DIM, SCALE, DROPOUT, SEED = 4, 8, 0.4, 0.25, (7, 11)
# The (start, length) of each sequence in each batch entry.
PACKED_QUERIES = [[(0, 5), (5, 9), (17, 7)], [(2, 3), (8, 12)]]
PACKED_KEYS = [[(1, 11), (12, 4), (20, 9)], [(0, 16), (16, 12)]]
PADDED_QUERIES, PADDED_KEYS = [[(0, 24)], [(0, 15)]], [[(0, 19)], [(0, 22)]]


def lengths_and_offsets(spans):
    lengths, offsets = np.full((2, 3), -1), np.full((2, 4), -1)
    for entry, row in enumerate(spans):
        offsets[entry, : len(row)], lengths[entry, : len(row)] = zip(*row, strict=True)
        offsets[entry, len(row)] = sum(row[-1])
    return jnp.asarray(lengths), jnp.asarray(offsets)


def ids_and_positions(spans, total):
    ids, positions = np.zeros((2, 2, total), np.int32)
    for entry, row in enumerate(spans):
        for index, (start, length) in enumerate(row):
            ids[entry, start : start + length] = index + 1
            positions[entry, start : start + length] = range(length)
    return jnp.asarray(ids), jnp.asarray(positions)


class Case:
    """One call: its arrays, the arguments that describe them, and the expected results."""

    def __init__(self, layout, mask_type, bias_type, softmax_type, window, description):
        self.layout, self.mask_type, self.window = layout, mask_type, window
        self.bias_type, self.softmax_type, self.description = bias_type, softmax_type, description
        self.totals = (24, 24) if layout.is_qkvpacked() else (24, 32)
        spans = (PACKED_QUERIES, PACKED_KEYS) if layout.is_thd() else (PADDED_QUERIES, PADDED_KEYS)
        self.spans = (spans[0], spans[0]) if layout.is_qkvpacked() else spans
        if not mask_type.is_padding():
            self.spans = [[[(0, total)]] * 2 for total in self.totals]
        rng, kv_heads = np.random.default_rng(0), HEADS if layout.is_qkvpacked() else 2
        shapes = dict.fromkeys("kv", (2, self.totals[1], kv_heads, DIM)) | {
            "q": (2, 24, HEADS, DIM)
        }
        if bias_type is not AttnBiasType.NO_BIAS:
            shapes["bias"] = (1, HEADS, *self.totals)
        if softmax_type is AttnSoftmaxType.LEARNABLE_SOFTMAX:
            shapes["sinks"] = (1, HEADS)
        self.arrays = {n: rng.normal(size=shape).astype(np.float32) for n, shape in shapes.items()}
        self.d_out = rng.normal(size=shapes["q"]).astype(np.float32)

    def with_nan_in_unused_tokens(self):
        """The arrays and the output's gradient."""
        used = np.zeros((2, 2, max(self.totals)), bool)
        for entry, rows in enumerate(zip(*self.spans, strict=True)):
            for (q_start, q_len), (kv_start, kv_len) in zip(*rows, strict=True):
                used[0, entry, q_start : q_start + q_len] = kv_len > 0
                used[1, entry, kv_start : kv_start + kv_len] = q_len > 0

        def spoil(x, side):
            return np.where(used[side, :, : x.shape[1], None, None], x, np.float32("nan"))

        spoiled = {name: spoil(self.arrays[name], int(name != "q")) for name in "qkv"}
        return self.arrays | spoiled, spoil(self.d_out, 0)

    def max_logit(self):
        q, k = (self.arrays[name].astype(np.float64) for name in "qk")
        logits = np.einsum("bthd,bshd->bhts", q, k.repeat(HEADS // k.shape[2], 2)) * SCALE
        logits += self.arrays["bias"]
        return np.where(self.visible(), logits, -np.inf).max((0, 2, 3))

    def visible(self):
        visible = np.zeros((2, 1, *self.totals), bool)
        left, right = self.window or (-1, -1)
        right = 0 if self.mask_type.is_causal() else right
        for entry, rows in enumerate(zip(*self.spans, strict=True)):
            for (q_start, q_len), (kv_start, kv_len) in zip(*rows, strict=True):
                diagonal = kv_len - q_len if self.mask_type.is_bottom_right() else 0
                ahead = np.arange(kv_len) - np.arange(q_len)[:, None] - diagonal
                block = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
                visible[entry, 0, q_start : q_start + q_len, kv_start : kv_start + kv_len] = block
        return visible

    def descriptor(self, reorder=lambda x: x):
        if self.description == "mask":
            return jnp.asarray(~self.visible())
        if self.description == "ids":
            sides = map(ids_and_positions, self.spans, self.totals)
            ids, positions = (tuple(map(reorder, pair)) for pair in zip(*sides, strict=True))
            return SequenceDescriptor.from_segment_ids_and_pos(ids, positions)
        lengths, offsets = zip(*map(lengths_and_offsets, self.spans), strict=True)
        if self.layout.is_thd():
            return SequenceDescriptor.from_seqlens_and_offsets(lengths, offsets)
        return SequenceDescriptor.from_seqlens(tuple(x[:, 0] for x in lengths))

    def call(self, arrays, descriptor, **changes):
        q, k, v = (arrays[name] for name in "qkv")
        qkv = (q, jnp.stack([k, v], 2)) if self.layout.is_kvpacked() else (q, k, v)
        arguments = {
            "qkv": (jnp.stack([q, k, v], 2),) if self.layout.is_qkvpacked() else qkv,
            "bias": arrays.get("bias"),
            "sequence_descriptor": descriptor,
            "seed": jnp.array([SEED, (1, 2)], jnp.uint32),
            "attn_bias_type": self.bias_type,
            "attn_mask_type": self.mask_type,
            "qkv_layout": self.layout,
            "softmax_type": self.softmax_type,
            "scaling_factor": SCALE,
            "dropout_probability": DROPOUT,
            "is_training": True,
            "max_segments_per_seq": 3,
            "window_size": self.window,
            "softmax_offset": arrays["sinks"][..., None, None] if "sinks" in arrays else None,
        }
        return fused_attn(**arguments | changes)

    def check(self, function, descriptor, dropout=DROPOUT):
        """`function(arrays, descriptor)` must give the formula's output and gradients."""

        arrays, d_out = self.with_nan_in_unused_tokens()

        def run(arrays, descriptor):
            out, pull_back = jax.vjp(lambda arrays: function(arrays, descriptor), arrays)
            return {"out": out, **pull_back(jnp.asarray(d_out))[0]}

        traced = jax.jit(run).trace(arrays, descriptor)
        assert count_passes(traced) >= 2
        compiled = traced.lower().compile(QUICK_COMPILE)
        options, factor = dict(self.arrays), 1
        if self.bias_type is AttnBiasType.PRE_SCALE_BIAS:
            options["bias"], factor = options["bias"].astype(np.float64) * SCALE, SCALE
        if self.softmax_type is AttnSoftmaxType.OFF_BY_ONE_SOFTMAX:
            options["sinks"] = np.zeros(HEADS)
        seed = SEED[0] << 32 | SEED[1]
        formula = reference.Attention(
            **options, mask=self.visible(), scale=SCALE, dropout=dropout, seed=seed
        )
        expected = {"out": formula.out, **formula.gradients(self.d_out, None)}
        for name, result in compiled(arrays, descriptor).items():
            true = expected[name] * (factor if name == "bias" else 1)
            np.testing.assert_allclose(result, true, rtol=2e-5, atol=2e-5, err_msg=name)
        return compiled.as_text()


def covering_cases():
    """Each layout with each mask type that it takes, the other options in turn."""
    biases, windows = (
        itertools.cycle(AttnBiasType),
        itertools.cycle([None, (3, 2), (-1, 1), (4, -1), (-1, -1)]),
    )
    softmaxes = itertools.cycle([*AttnSoftmaxType, AttnSoftmaxType.VANILLA_SOFTMAX])
    for layout, mask_type in itertools.product(QKVLayout, AttnMaskType):
        if layout.is_thd() and not mask_type.is_padding():
            continue
        for description in ("lengths", "ids") if mask_type.is_padding() else ("lengths",):
            options = layout, mask_type, next(biases), next(softmaxes), next(windows), description
            yield pytest.param(options, id="-".join(getattr(x, "name", str(x)) for x in options))


@pytest.mark.parametrize("options", list(covering_cases()))
def test_matches_the_formula_with_dropout(options, device):
    with jax.default_device(jax.devices(device)[0]):
        case = Case(*options)
        case.check(case.call, case.descriptor())


def simple_case(mask_type, layout=QKVLayout.BSHD_BSHD_BSHD, description="lengths", window=None):
    options = AttnBiasType.POST_SCALE_BIAS, AttnSoftmaxType.LEARNABLE_SOFTMAX
    return Case(layout, mask_type, *options, window, description)


@pytest.mark.parametrize("mask_type", [AttnMaskType.PADDING_MASK, AttnMaskType.PADDING_CAUSAL_MASK])
def test_a_mask_array_without_training(mask_type):
    case = simple_case(mask_type, description="mask")
    case.check(lambda *x: case.call(*x, is_training=False, seed=None), case.descriptor(), dropout=0)


def test_a_typed_key_is_the_same_seed():
    case, key = simple_case(AttnMaskType.NO_MASK), jax.random.wrap_key_data(np.uint32(SEED))
    case.check(lambda *x: case.call(*x, seed=key), None)


@pytest.mark.parametrize("description", ["lengths", "ids"])
def test_a_sequence_with_tokens_on_one_side_only(description):
    case = simple_case(AttnMaskType.PADDING_MASK, QKVLayout.THD_THD_THD, description)
    case.spans = [[(0, 5), (5, 0), (9, 7)], [(2, 3)]], [[(1, 0), (3, 4), (20, 9)], [(0, 16)]]
    case.check(case.call, case.descriptor())


@pytest.mark.parametrize(
    ("lengths", "offsets"),
    [([5, 4], [0, 3, 7]), ([3, 9], [0, 3, 12]), ([3, 2], [0, -1, 5]), ([9], None)],
    ids=["overlap", "too long", "no start", "too long, unpacked"],
)
def test_impossible_sequences_raise_or_give_nan(lengths, offsets):
    layout = QKVLayout.BSHD_BSHD_BSHD if offsets is None else QKVLayout.THD_THD_THD
    case, x = simple_case(AttnMaskType.PADDING_MASK, layout), jnp.ones((2, 8, HEADS, DIM))
    arrays = dict.fromkeys("qkv", x) | {"bias": jnp.zeros(()), "sinks": jnp.zeros((1, HEADS))}
    if offsets is None:
        descriptor = SequenceDescriptor.from_seqlens(jnp.array([8, *lengths]))
    else:
        rows = jnp.array([[3, 5], lengths]), jnp.array([[5, 0, 8], offsets])
        descriptor = SequenceDescriptor.from_seqlens_and_offsets(*rows)
    with pytest.raises(ValueError, match="sequence_descriptor is impossible in batch entry 1"):
        case.call(arrays, descriptor)
    out = jax.jit(case.call)(arrays, descriptor)
    assert np.isfinite(out[0]).all()
    assert np.isnan(out[1]).all()


@pytest.mark.parametrize(
    ("description", "spans"),
    [
        ("ids", [(2, 22)]),
        ("ids", [(0, 5), (7, 9)]),
        ("ids", [(0, 5), (5, 9)]),
        ("mask", [(2, 22)]),
        ("mask", [(0, 5), (7, 9)]),
    ],
    ids=str,
)
def test_what_lengths_cannot_say_is_refused_without_packing(description, spans):
    case = simple_case(AttnMaskType.PADDING_CAUSAL_MASK, description=description)
    case.spans = [[[(0, 20)], spans]] * 2
    with pytest.raises(ValueError, match=r"impossible in batch entry 1.*all padding after it"):
        case.call(case.arrays, case.descriptor())
    out = jax.jit(case.call)(case.arrays, case.descriptor())
    assert np.isfinite(out[0]).all()
    assert np.isnan(out[1]).all()


def test_a_mask_may_hide_the_first_tokens_where_the_band_does():
    mask_type = AttnMaskType.PADDING_CAUSAL_BOTTOM_RIGHT_MASK
    case = simple_case(mask_type, description="mask", window=(2, 0))
    case.check(lambda *x: case.call(*x, is_training=1), case.descriptor())


def test_a_mask_of_the_keys_alone_keeps_every_query():
    case = simple_case(AttnMaskType.PADDING_MASK, description="mask")
    case.spans = [[(0, 24)]] * 2, PADDED_KEYS
    case.check(case.call, case.descriptor()[:, :, :1])


@pytest.mark.parametrize("layout", [QKVLayout.BSHD_BS2HD, QKVLayout.THD_THD_THD])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_max_logit(layout, has_sinks, device):
    softmax = AttnSoftmaxType.from_str("learnable" if has_sinks else "vanilla")
    options = AttnMaskType.PADDING_CAUSAL_MASK, AttnBiasType.POST_SCALE_BIAS, softmax
    case = Case(layout, *options, (4, 0), "lengths")
    if has_sinks:
        case.arrays["sinks"][0, 0] = 12  # Above every logit.

    def call(arrays, descriptor):
        return case.call(arrays, descriptor, return_max_logit=True)

    with jax.default_device(jax.devices(device)[0]):
        # Adding the maximum must not change any gradient.
        case.check(
            lambda *x: call(*x)[0] + (call(*x)[1] - case.max_logit()).sum(), case.descriptor()
        )
        _, max_logit = jax.jit(call)(case.arrays, case.descriptor())
    np.testing.assert_allclose(max_logit, case.max_logit().astype(np.float32), 1e-5, strict=True)


def test_the_older_call_for_packed_sequences():
    mask, layout = AttnMaskType.PADDING_CAUSAL_MASK, QKVLayout.THD_THD_THD
    bias, softmax = AttnBiasType.POST_SCALE_BIAS, AttnSoftmaxType.VANILLA_SOFTMAX
    case = Case(layout, mask, bias, softmax, (3, 0), "lengths")

    def call(x, spans):
        arguments = x["bias"], *spans.seqlens, *spans.seq_offsets, jnp.uint32(SEED), bias, mask
        qkv = x["q"], x["k"], x["v"]
        return te.fused_attn_thd(qkv, *arguments, layout, SCALE, DROPOUT, True, 3, (3, 0))

    case.check(call, case.descriptor())


DEVICES = 2


def token_order(name, total):
    """The natural index of the token at each place of the original's balanced orders."""
    if name == "chunks":
        chunks = np.arange(total).reshape(2 * DEVICES, -1)
        return np.concatenate([chunks[[r, -1 - r]].ravel() for r in range(DEVICES)])
    if name == "stripes":
        return np.argsort(np.arange(total) // 2 % DEVICES, stable=True)
    return np.arange(total)


@pytest.mark.parametrize(
    ("order", "layout", "strategy", "axis_type"),
    [
        ("natural", QKVLayout.BSHD_BS2HD, CPStrategy.ALL_GATHER, AxisType.Auto),
        ("chunks", QKVLayout.BSHD_BSHD_BSHD, CPStrategy.RING, AxisType.Auto),
        ("stripes", QKVLayout.THD_THD_THD, CPStrategy.RING, AxisType.Auto),
        ("chunks", QKVLayout.BS3HD, CPStrategy.DEFAULT, AxisType.Explicit),
        ("stripes", QKVLayout.THD_T2HD, CPStrategy.ALL_GATHER, AxisType.Explicit),
    ],
)
def test_context_parallelism(make_mesh, order, layout, strategy, axis_type):
    case = simple_case(AttnMaskType.PADDING_CAUSAL_MASK, layout, "ids", (6, 0))
    mesh = make_mesh(axis_type.name.lower(), cp=DEVICES)
    place = jax.reshard if axis_type is AxisType.Explicit else jax.lax.with_sharding_constraint
    split = PartitionSpec(None, "cp")

    def reorder(x, axis=1):
        return jnp.take(x, token_order(order, x.shape[axis]), axis)

    def function(arrays, descriptor):
        moved = {n: place(reorder(arrays[n]), split) for n in "qkv"}
        out = case.call(
            arrays | moved | {"bias": reorder(reorder(arrays["bias"], 2), 3)},
            jax.tree.map(lambda x: place(x, split), descriptor),
            context_parallel_strategy=strategy,
            context_parallel_axis="cp",
            context_parallel_causal_load_balanced=order != "natural",
            stripe_size=2 if order == "stripes" else None,
        )
        return place(out, PartitionSpec())[:, np.argsort(token_order(order, out.shape[1]))]

    with jax.set_mesh(mesh):
        program = case.check(function, case.descriptor(reorder))
    assert "collective-permute" in program


def test_balanced_ids_may_come_in_either_order_but_have_no_hole(make_mesh):
    case, order = simple_case(AttnMaskType.PADDING_MASK), token_order("chunks", 8)
    x, natural = np.float32(np.arange(8 * HEADS).reshape(1, 8, HEADS, 1) / 32), np.arange(8)
    arrays = dict.fromkeys("qkv", x) | {"bias": jnp.zeros(()), "sinks": jnp.zeros((1, HEADS))}
    options = {"context_parallel_axis": "cp", "context_parallel_causal_load_balanced": True}
    call = jax.jit(lambda descriptor: case.call(arrays, descriptor, **options))

    def run(ids, positions):
        return call(SequenceDescriptor.from_segment_ids_and_pos(ids[None], positions[None]))

    ids = np.int32(natural < 4)
    with jax.set_mesh(make_mesh("auto", cp=DEVICES)):
        out = run(ids[order], order)
        assert np.isfinite(out).all()
        np.testing.assert_array_equal(run(ids, natural), out)
        assert np.isnan(run(ids, order)).all()


@pytest.mark.filterwarnings("ignore:.*with mesh.*:DeprecationWarning")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("how", ["eager", "jit", "jit of sharded arrays"])
def test_the_mesh_of_a_with_statement(make_mesh, axis_type, how):
    case = simple_case(AttnMaskType.CAUSAL_MASK)
    mesh = make_mesh(axis_type.name.lower(), cp=DEVICES)
    arrays = dict(case.arrays)
    if how == "jit of sharded arrays":
        sharding = NamedSharding(mesh, PartitionSpec(None, "cp"))
        arrays |= {name: jax.device_put(arrays[name], sharding) for name in "qkv"}

    def call(arrays):
        return case.call(arrays, None, context_parallel_axis="cp", return_max_logit=True)

    with mesh:
        if how != "eager":
            call = jax.jit(call).lower(arrays).compile(QUICK_COMPILE)
            assert "collective-permute" in call.as_text()
        out, max_logit = call(arrays)
    np.testing.assert_allclose(out, case.call(case.arrays, None), atol=2e-5)
    np.testing.assert_allclose(max_logit, case.max_logit(), 1e-5)


@pytest.mark.parametrize(
    ("strategy", "stripe_size", "order"),
    [
        ("DualChunkSwap", None, [0, 1, 6, 7, 2, 3, 4, 5]),
        ("Striped", None, [0, 2, 4, 6, 1, 3, 5, 7]),
        ("Striped", 2, [0, 1, 4, 5, 2, 3, 6, 7]),
    ],
)
def test_reordering(strategy, stripe_size, order):
    tokens, strategy = jnp.arange(8)[None, :, None], te.ReorderStrategy[strategy]
    dealt = te.reorder_causal_load_balancing(tokens, strategy, 2, 1, stripe_size)
    assert dealt.ravel().tolist() == order
    restored = te.inverse_reorder_causal_load_balancing(dealt, strategy, 2, 1, stripe_size)
    np.testing.assert_array_equal(restored, tokens, strict=True)
    with pytest.raises(ValueError, match="there are 7 tokens; expected a multiple"):
        te.reorder_causal_load_balancing(tokens[:, 1:], strategy, 2, 1, stripe_size)


def test_names_and_layouts():
    assert AttnSoftmaxType.from_str("off_by_one") is AttnSoftmaxType.OFF_BY_ONE_SOFTMAX
    assert te.canonicalize_attn_mask_type("no_mask") is AttnMaskType.NO_MASK
    assert te.canonicalize_attn_mask_type("causal_padding") is AttnMaskType.PADDING_CAUSAL_MASK
    assert te.canonicalize_attn_mask_type("causal_bottom_right").is_bottom_right()
    for convert in (AttnSoftmaxType.from_str, te.canonicalize_attn_mask_type):
        with pytest.raises(ValueError, match="_type is 'sparse'"):
            convert("sparse")
    for layout in QKVLayout:
        forms = layout.to_qkvpacked(), layout.to_kvpacked(), layout.to_separate()
        assert forms[0].is_qkvpacked() and forms[1].is_kvpacked() and forms[2].is_separate()
        assert {form.get_qkv_format().name for form in forms} == {
            "THD" if layout.is_thd() else "BSHD"
        }


def test_masks_written_out():
    ids = jnp.array([[1, 1, 0, 2, 2, 2, 1]])
    assert te.run_length_fill(ids).tolist() == [[2, 2, 0, 3, 3, 3, 1]]
    queries, keys = jnp.array([[0, 1]]), jnp.array([[0, 1, 2, 3]])
    assert te.make_swa_mask(queries, keys, (0, 1)).tolist() == [[[[1, 1, 0, 0], [0, 1, 1, 0]]]]
    at_the_ends = te.make_swa_mask(queries, keys, (1, 0), bool, queries * 0 + 1, keys * 0 + 1)
    assert at_the_ends.tolist() == [[[[0, 1, 1, 1], [0, 0, 1, 1]]]]


@pytest.mark.parametrize(
    ("dtype", "heads", "dim", "expected"),
    [
        ("float32", 4, 7, True),
        ("int8", 4, 8, False),
        ("bfloat16", 3, 8, False),
        ("float16", 4, 2**14, False),
    ],
)
def test_availability(dtype, heads, dim, expected):
    kinds = QKVLayout.T3HD, AttnBiasType.POST_SCALE_BIAS, AttnMaskType.PADDING_MASK
    options = *kinds, AttnSoftmaxType.VANILLA_SOFTMAX, 0.1
    sizes = heads, 2, 33, 70, dim, dim
    assert te.is_fused_attn_kernel_available(True, 2, dtype, dtype, *options, *sizes) is expected


DataType = enum.Enum("DataType", "FLOAT INT32 BOOLEAN")


def capped_blocks(graph, score, tensors):
    """Softcap, a slope for each head, and causality in blocks of four, as cuDNN's calls."""
    integers = {"compute_data_type": DataType.INT32}
    row, column = (
        graph.gen_index(input=score, axis=axis, **integers).set_data_type(DataType.INT32)
        for axis in (2, 3)
    )
    score = graph.mul(graph.tanh(input=graph.div(a=score, b=tensors["cap"])), tensors["cap"])
    score = graph.add(score, graph.mul(tensors["slopes"], graph.sub(column, row, DataType.FLOAT)))
    blocks = [graph.div(x, tensors["four"], **integers) for x in (row, column)]
    keep = graph.cmp_ge(input=blocks[0], comparison=blocks[1], compute_data_type=DataType.BOOLEAN)
    return graph.binary_select(input0=score, input1=tensors["lowest"], mask=keep)


def test_a_score_mod_keeps_its_meaning_and_gets_true_gradients():
    rng = np.random.default_rng(0)
    shapes = [(2, 9, HEADS, DIM), (2, 14, HEADS, DIM), (2, 14, HEADS, DIM), (1, HEADS, 1, 1)]
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]

    def ours(q, k, v, slopes):
        kinds = AttnBiasType.NO_BIAS, AttnMaskType.NO_MASK, QKVLayout.BSHD_BSHD_BSHD
        tensors = {"cap": 0.8, "four": 4, "lowest": -1e9, "slopes": slopes}
        return fused_attn(
            (q, k, v), None, None, None, *kinds, AttnSoftmaxType.VANILLA_SOFTMAX, SCALE, 0.0, True,
            score_mod=capped_blocks, score_mod_tensors=tensors,
        )  # fmt: skip

    def formula(q, k, v, slopes):
        i, j = np.ogrid[:9, :14]
        scores = 0.8 * jnp.tanh(jnp.einsum("bthd,bshd->bhts", q, k) * SCALE / 0.8)
        scores = jnp.where(i // 4 >= j // 4, scores + slopes * (j - i), -1e9)
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)

    def step(function):
        out, pull = jax.vjp(jax.jit(function), *arrays)
        return out, *pull(jnp.cos(out))

    for result, expected in zip(step(ours), step(formula), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"score_mod": lambda graph, *_: graph.matmul}, NotImplementedError),
        ({"score_mod_tensors": {"cap": 1.0}}, ValueError),
        ({"attn_mask_type": "causal"}, TypeError),
        ({"attn_bias_type": AttnBiasType.NO_BIAS}, ValueError),
        ({"bias": None}, ValueError),
        ({"softmax_offset": None}, ValueError),
        ({"softmax_offset": np.zeros(HEADS)}, ValueError),
        ({"seed": None}, ValueError),
        ({"sequence_descriptor": None}, ValueError),
        ({"qkv_layout": QKVLayout.THD_THD_THD}, ValueError),
        ({"qkv": (np.ones((1, 2, 3, 4)),)}, ValueError),
        ({"context_parallel_axis": "absent"}, ValueError),
        ({"context_parallel_causal_load_balanced": True}, ValueError),
        ({"stripe_size": 4}, ValueError),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_refusals_name_the_argument(changes, error):
    case = simple_case(AttnMaskType.PADDING_MASK)
    with pytest.raises(error, match=next(iter(changes))):
        case.call(case.arrays, case.descriptor(), **changes)
