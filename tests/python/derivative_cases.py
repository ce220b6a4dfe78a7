"""Every nesting of two derivatives, in `torch.func` or in `jax`."""

KINDS = (
    "forward",
    "forward over forward",
    "forward over reverse",
    "reverse over forward",
    "reverse over reverse",
)


def derivative(kind, lib, function, x, u, w):
    """`function` takes a dict of arrays and gives one array. u and w are directions like x."""

    def loss(x):
        out = function(x)
        return (out * out + out).sum()

    def along(f, direction):
        return lambda x: lib.jvp(f, (x,), (direction,))[1]

    if kind == "forward":
        return along(function, u)(x)
    if kind == "forward over forward":
        return along(along(function, u), w)(x)
    if kind == "forward over reverse":
        return along(lib.grad(loss), u)(x)
    if kind == "reverse over forward":
        return lib.grad(along(loss, u))(x)
    return lib.vjp(lib.grad(loss), x)[1](u)[0]
