"""Score and mask functions for both front ends, and what the frameworks themselves make of them."""

import math
import operator

import numpy as np

BATCH, HEADS, DIM = 2, 4, 8


class RandomFunctions:
    """A seeded pair of functions, in the operations of `xp`. They work on whole grids too."""

    def __init__(self, seed, xp, to_real):
        self.seed, self.xp, self.to_real = seed, xp, to_real

    def arrays(self):
        rng = np.random.default_rng(self.seed)
        q_len, kv_len = rng.integers(1, 150, 2)
        shapes = {
            "q": (BATCH, q_len, HEADS, DIM),
            "k": (BATCH, kv_len, HEADS, DIM),
            "v": (BATCH, kv_len, HEADS, DIM),
            "line": (11,),
            "grid": (5, 7),
            "gain": (),
        }
        trained = {name: np.asarray(rng.standard_normal(x)) for name, x in shapes.items()}
        fixed = {"whole": rng.integers(-9, 9, 13).astype(np.int32), "flags": rng.random(6) < 0.6}
        return trained, fixed

    def bind(self, tables):
        def score_mod(score, *indices):
            terms = _Terms(self, tables, indices, 1)
            return terms.pick(
                lambda: score + terms.real(3),
                lambda: score * terms.real(2) + terms.real(2),
                lambda: terms.smooth(score + terms.real(2)),
                lambda: self.xp.where(terms.truth(2), score * tables["gain"], terms.real(2)),
            )

        def mask_mod(*indices):
            terms = _Terms(self, tables, indices, 2)
            return terms.truth(2) | terms.truth(2)

        return {"score_mod": score_mod, "mask_mod": mask_mod}


class _Terms:
    def __init__(self, functions, tables, indices, stream):
        self.xp, self.to_real, self.tables = functions.xp, functions.to_real, tables
        self.indices, self.rng = indices, np.random.default_rng([functions.seed, stream])

    def one_of(self, *items):
        return items[self.rng.integers(len(items))]

    def pick(self, *makers):
        return self.one_of(*makers)()

    def index(self, depth, size):
        """It may count from the end."""
        return self.integer(depth) % size - self.one_of(0, size)

    def integer(self, depth):
        b, h, i, j = self.indices
        if depth <= 0:
            return self.one_of(b, h, i, j, j - i, j - i)
        xp, x = self.xp, self.integer(depth - 1)
        ring = (operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor)
        divisions = (operator.floordiv, operator.mod, xp.fmod)
        return self.pick(
            lambda: self.one_of(*ring, xp.minimum, xp.maximum)(x, self.integer(depth - 1)),
            lambda: self.one_of(*divisions)(x, self.one_of(-7, -2, 3, 16)),
            lambda: self.one_of(operator.lshift, operator.rshift)(x, self.one_of(1, 3)),
            lambda: self.one_of(operator.neg, operator.invert, abs)(x),
            lambda: xp.clip(x, -5, 20),
            lambda: xp.where(self.truth(depth - 1), x, self.integer(depth - 1)),
            lambda: self.tables["whole"][self.index(depth - 1, 13)] + x,
        )

    def truth(self, depth):
        if depth <= 0:
            compare = self.one_of(operator.lt, operator.ge, operator.ne, operator.le)
            return compare(self.integer(0), self.integer(0) + self.one_of(-3, 0, 40))
        return self.pick(
            lambda: self.one_of(operator.gt, operator.eq)(self.integer(depth), self.integer(1)),
            lambda: self.truth(depth - 1) & self.truth(depth - 1),
            lambda: self.truth(depth - 1) ^ ~self.truth(depth - 1),
            lambda: self.tables["flags"][self.index(depth - 1, 6)],
        )

    def smooth(self, x):
        xp = self.xp
        return self.pick(
            lambda: self.one_of(xp.tanh, xp.sin, xp.cos, abs)(x),
            lambda: self.one_of(xp.exp, xp.exp2, xp.expm1)(xp.clip(x, -2.0, 1.0)),
            lambda: self.one_of(xp.log, xp.log2, xp.log1p, xp.sqrt)(x * x + 0.5),
            lambda: (abs(x) + 0.5) ** -1.5,
        )

    def real(self, depth):
        if depth <= 0:
            return self.pick(
                lambda: self.tables["line"][self.index(1, 11)],
                lambda: self.tables["grid"][self.index(0, 5), self.index(1, 7)],
                lambda: self.tables["gain"] * self.to_real(self.integer(1) % 9) / 8,
            )
        xp, x = self.xp, self.real(depth - 1)
        binary = self.one_of(operator.add, operator.sub, operator.mul, xp.minimum, xp.maximum)
        return self.pick(
            lambda: binary(x, self.real(depth - 1)),
            lambda: x / (abs(self.real(depth - 1)) + 1),
            lambda: self.smooth(x),
            lambda: xp.where(self.truth(depth - 1), x, -0.25),
        )


def dense_attention(xp, q, k, v, *, score_mod, mask_mod, q_offset):
    """Calls the functions on whole grids of indices."""
    scores = xp.einsum("bthd,bshd->bhts", q, k) / math.sqrt(q.shape[-1])
    b, h, i, j = (xp.arange(n).reshape(-1, *[1] * (3 - at)) for at, n in enumerate(scores.shape))
    scores = score_mod(scores, b, h, i + q_offset, j) + 0 * scores
    scores = xp.where(mask_mod(b, h, i + q_offset, j), scores, -math.inf)
    weights = xp.exp(scores)
    totals = weights.sum(-1)[..., None]
    return xp.einsum("bhts,bshd->bthd", weights / xp.where(totals > 0, totals, 1), v)


def as_functions(attention):
    """`attention` on a problem of `problems`, whose bias and mask it gets as functions."""

    def run(q, k, v, *, bias, mask, **options):
        def row(b, i):
            offset = options.get("q_offset", 0)
            return i - (offset if isinstance(offset, int) else offset[b])

        return attention(
            q,
            k,
            v,
            score_mod=lambda score, b, h, i, j: score + bias[h, row(b, i), j],
            mask_mod=lambda b, h, i, j: mask[b, 0, row(b, i), j],
            **options,
        )

    return run


def neighbourhood(b, h, i, j):
    """On an image 24 wide, and wider for later entries and heads."""
    return (abs(i // 24 - j // 24) <= 6 + 3 * b + 2 * h) | (j == 400)


def tile_classes(visible):
    """0, 1 or 2 for each 128 x 128 tile that is hidden, partial or full."""
    rows, columns = (range(0, size, 128) for size in visible.shape[2:])
    tiles = [[visible[..., i : i + 128, j : j + 128] for j in columns] for i in rows]
    kinds = [[x.any((2, 3)).astype(int) + x.all((2, 3)) for x in row] for row in tiles]
    return np.array(kinds).transpose(2, 3, 0, 1)
