"""Attention and its gradients in NumPy float64, unfused, with the derivatives written out.

Arguments are those of the front ends, as NumPy arrays.
"""

import math

import numpy as np

TRAINABLE = ("q", "k", "v", "bias", "sinks")


def _philox(seed, counter):
    """Philox4x32-10 of an array of counters whose last axis holds the four words."""
    words = np.moveaxis(counter.astype(np.uint32), -1, 0)
    for step in range(10):
        low_key = np.uint32((seed + step * 0x9E3779B9) % 2**32)
        high_key = np.uint32((seed // 2**32 + step * 0xBB67AE85) % 2**32)
        high0, low0 = np.divmod(words[0] * np.uint64(0xD2511F53), np.uint64(2**32))
        high2, low2 = np.divmod(words[2] * np.uint64(0xCD9E8D57), np.uint64(2**32))
        mixed = [high2 ^ words[1] ^ low_key, low2, high0 ^ words[3] ^ high_key, low0]
        words = np.array(mixed).astype(np.uint32)
    return words


def dropout_mask(shape, dropout, seed, origin=None):
    """True where a weight of the (B, H, T, S) scores is kept."""
    origin = np.zeros(4, np.int64) if origin is None else np.array(origin, np.int64)

    def token_words(length, first):
        entry, head, token = np.indices((math.prod(shape[:-3]), shape[-3], length))
        counter = [token + first, head + origin[1], entry + origin[0], np.zeros_like(token)]
        return _philox(int(seed), np.stack(counter, -1))

    query = token_words(shape[-2], origin[2])[..., :, None]
    key = token_words(shape[-1], origin[3])[..., None, :]
    draws = query[0] * key[2] + query[1] * key[3]
    return draws.reshape(shape) >= math.floor(dropout * 2**32)


def _sum_to(array, shape):
    array = array.sum(tuple(range(array.ndim - len(shape))))
    return array.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def _before(length, limit):
    return np.arange(length) < np.asarray(length if limit is None else limit)[..., None]


class Attention:
    """One call. Holds `out` and `lse`, and differentiates them."""

    def __init__(self, q, k, v, **options):
        options = {name: value for name, value in options.items() if value is not None}
        given = options | {"q": q, "k": k, "v": v}
        self._shapes = {name: np.shape(given[name]) for name in TRAINABLE if name in given}
        *batch, q_len, heads, dim = q.shape
        shape = (*batch, heads, q_len, k.shape[-3])
        real_queries = _before(q_len, options.get("q_lengths"))
        real_keys = _before(shape[-1], options.get("kv_lengths"))

        def by_head(array, real):
            array = np.where(real[..., None, None], np.asarray(array, np.float64), 0)
            return np.repeat(array, heads // array.shape[-2], -2).swapaxes(-2, -3)

        self._q, self._k = by_head(q, real_queries), by_head(k, real_keys)
        self._v = by_head(v, real_keys)
        self._scale = options.get("scale", 1 / math.sqrt(dim))
        self._kept = 1.0
        if rate := options.get("dropout"):
            mask = dropout_mask(shape, rate, options["seed"], options.get("dropout_origin"))
            self._kept = mask / (1 - rate)

        unpadded = real_queries[..., None, :, None] & real_keys[..., None, None, :]
        self._normalise(np.where(unpadded, self._logits(shape, options), -np.inf), options)
        self.out = ((self._weights * self._kept) @ self._v).swapaxes(-2, -3)

    def _logits(self, shape, options):
        default = np.arange(shape[-2]) + np.asarray(options.get("q_offset", 0))[..., None]
        positions = np.asarray(options.get("q_positions", default), np.int64)
        ahead = np.arange(shape[-1]) - positions[..., None, :, None]

        logits, self._cap_slope = self._scale * self._q @ self._k.swapaxes(-1, -2), 1.0
        if "softcap" in options:
            bent = np.tanh(logits / options["softcap"])
            logits, self._cap_slope = options["softcap"] * bent, 1 - bent**2
        logits = logits + np.asarray(options.get("bias", 0), np.float64)
        logits -= np.asarray(options.get("alibi_slopes", 0), np.float64)[..., None, None] * abs(
            ahead
        )

        left, right = (np.inf if x is None else x for x in options.get("window", (None, None)))
        seen = (-left <= ahead) & (ahead <= (0 if options.get("causal") else right))
        seen = seen & options.get("mask", True)
        if "q_segment_ids" in options:
            query_ids, key_ids = options["q_segment_ids"], options["kv_segment_ids"]
            seen = seen & (query_ids[..., None, :, None] == key_ids[..., None, None, :])
        return np.where(seen, logits, -np.inf)

    def _normalise(self, logits, options):
        sinks = np.asarray(options.get("sinks", -np.inf), np.float64)[..., None]
        largest = np.maximum(logits.max(-1, initial=-np.inf), sinks)
        shift = np.where(np.isneginf(largest), 0, largest)
        terms, sink_terms = np.exp(logits - shift[..., None]), np.exp(sinks - shift)
        total = np.where(np.isneginf(largest), 1, terms.sum(-1) + sink_terms)
        self._weights, self._sink_weights = terms / total[..., None], sink_terms / total
        self.lse = largest + np.log(total)

    def gradients(self, d_out, d_lse=None):
        """Those of sum(out * d_out) + sum(lse * d_lse), by the name of each trainable argument."""
        d_out, d_weights, d_lse = self._cotangents(d_out, d_lse)
        row_term = d_lse - (self._weights * d_weights).sum(-1)
        d_logits = self._weights * (d_weights + row_term[..., None])
        slopes = self._cap_slope * self._scale
        return self._collect(
            d_logits,
            slopes,
            self._q,
            self._k,
            self._weights * self._kept,
            d_out,
            self._sink_weights * row_term,
        )

    def magnitudes(self, d_out, d_lse=None):
        """For `out` and each gradient, the root of the summed squares of its terms.

        Rounding errors scale with this, however much the terms cancel.
        """
        d_out, d_weights, d_lse = self._cotangents(d_out, d_lse)
        row_term = d_lse**2 + (self._weights * d_weights**2).sum(-1)
        d_logits = self._weights**2 * (d_weights**2 + row_term[..., None])
        slopes, weights = self._scale**2, (self._weights * self._kept) ** 2
        squares = self._collect(
            d_logits,
            slopes,
            self._q**2,
            self._k**2,
            weights,
            d_out**2,
            self._sink_weights**2 * row_term,
        )
        squares["out"] = (weights @ self._v**2).swapaxes(-2, -3)
        return {name: np.sqrt(square) for name, square in squares.items()}

    def _cotangents(self, d_out, d_lse):
        d_out = np.asarray(d_out, np.float64).swapaxes(-2, -3)
        d_weights = self._kept * (d_out @ self._v.swapaxes(-1, -2))
        return d_out, d_weights, np.asarray(0 if d_lse is None else d_lse, np.float64)

    def _collect(self, d_logits, slopes, q, k, weights, d_out, d_sinks):
        d_products = d_logits * slopes

        def by_key(array, name):
            *batch, heads, length, size = array.shape
            groups = self._shapes[name][-2]
            grouped = array.reshape(*batch, groups, heads // groups, length, size)
            return grouped.sum(-3).swapaxes(-2, -3)

        full = {
            "q": (d_products @ k).swapaxes(-2, -3),
            "k": by_key(d_products.swapaxes(-1, -2) @ q, "k"),
            "v": by_key(weights.swapaxes(-1, -2) @ d_out, "v"),
            "bias": d_logits,
            "sinks": d_sinks.sum(-1),
        }
        return {name: _sum_to(full[name], shape) for name, shape in self._shapes.items()}
