"""Runs a padded problem packed or in pages, so that the usual reference can judge the result."""

import numpy as np

import problems

BY_TOKEN = {"q": ("q", "q_positions", "q_segment_ids"), "kv": ("k", "v", "kv_segment_ids")}


def problem(options=(), *, batch=(3,), **sizes):
    """One with lengths, whose sequences end together unless positions are asked for."""
    arguments = problems.problem([*options, "q_lengths", "kv_lengths"], batch=batch, **sizes)
    arguments["q_lengths"].flat[1] = 0
    if not {"q_offset", "q_positions"} & set(options):
        arguments["q_offset"] = arguments["kv_lengths"] - arguments["q_lengths"]
    return arguments


def _take(array, places, axis):
    """`places` has the batch axes before `axis`, and counts through `axis` and the next."""
    index = tuple(x[..., None] for x in np.indices(places.shape[:axis], sparse=True))
    return array[(*index, *np.divmod(places, array.shape[axis + 1]))]


def _pack(lengths, longest):
    """The starts, and where each token lies in the padded batch. Both ends are padding."""
    starts = 2 + np.concatenate([0 * lengths[..., :1], lengths.cumsum(-1)], -1).astype(np.int32)
    places = np.full((*lengths.shape[:-1], starts.max() + 3), lengths.shape[-1] * longest - 1)
    for at in np.ndindex(lengths.shape):
        places[at[:-1]][starts[at] : starts[at] + lengths[at]] = at[-1] * longest + np.arange(
            lengths[at]
        )
    return starts, places


def in_pages(arguments, size):
    """The keywords that replace k and v. What no entry owns is NaN, or names no page."""
    *batch, keys, _, _ = arguments["k"].shape
    count = keys // size
    table = np.random.default_rng(0).permutation(np.prod(batch, dtype=int) * count)
    pools = {
        x: arguments[x].reshape(-1, size, *arguments[x].shape[-2:])[np.argsort(table)] for x in "kv"
    }
    is_used = np.arange(count) * size < arguments["kv_lengths"][..., None]
    return pools | {
        "page_table": np.where(is_used, table.reshape(*batch, count), 2**30).astype(np.int32)
    }


def paged(attention, arguments, convert, size):
    pages = {name: convert(x) for name, x in in_pages(arguments, size).items()}
    return lambda **given: attention(**given | pages)


def packed(packed_attention, arguments, xp, convert, page_size=None):
    """A function with the keywords of `attention`, for a problem with these lengths."""
    axis, q_len = arguments["q"].ndim - 4, arguments["q"].shape[-3]
    has_default_offset = np.array_equal(
        arguments.get("q_offset"), arguments["kv_lengths"] - arguments["q_lengths"]
    )
    q_starts, _ = _pack(arguments["q_lengths"], q_len)
    is_real = np.arange(q_len) < arguments["q_lengths"][..., None]
    tokens = np.where(is_real, q_starts[..., :-1, None] + np.arange(q_len), 0)
    batch = tuple(x[..., None, None] for x in np.indices(tokens.shape[:axis], sparse=True))

    def attend(**given):
        if has_default_offset:
            del given["q_offset"]
        given["kv_starts"] = None
        for side in BY_TOKEN if page_size is None else ["q"]:
            del given[f"{side}_lengths"]
            starts, places = _pack(arguments[f"{side}_lengths"], arguments[side[0]].shape[-3])
            given[f"{side}_starts"] = convert(starts)
            given |= {x: _take(given[x], places, axis) for x in BY_TOKEN[side] if x in given}
        if page_size is not None:
            given |= {name: convert(x) for name, x in in_pages(arguments, page_size).items()}
        out, lse = packed_attention(**given)
        # Token 0 is padding.
        out, lse = out[(*batch, tokens)], lse.swapaxes(-1, -2)[(*batch, tokens)].swapaxes(-1, -2)
        if "sinks" in given:
            sinks = xp.zeros_like(lse) + given["sinks"][..., None]
            lse = xp.where(convert(is_real[..., None, :]), lse, sinks)
        return out, lse

    return attend
