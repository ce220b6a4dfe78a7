# Each model maps tokens, `(length, batch)`, to the logits of the next ones,
# `(alphabet, length, batch)`.

using Flux
using TrueAttn

embedding(rng, sizes) = Embedding(sizes; init=Flux.randn32(rng))

# One for each head. They stand in for position embeddings: each head prefers nearer characters.
const ALIBI_SLOPES = Float32[1, 1 / 2, 1 / 4, 1 / 16]

struct SelfAttention{A}
    heads::A
end

function (layer::SelfAttention)(x)
    return first(layer.heads(x; causal=true, alibi_slopes=ALIBI_SLOPES, slopes_gradient=false))
end

function transformer(rng; alphabet, width=64, depth=2)
    init = Flux.glorot_uniform(rng)
    residual(layers...) = SkipConnection(Chain(LayerNorm(width), layers...), +)
    heads() = TrueAttn.MultiHeadAttention(width; nheads=length(ALIBI_SLOPES), init)
    block() = Chain(
        residual(SelfAttention(heads())),
        residual(Dense(width => 4width, gelu; init), Dense(4width => width; init)),
    )
    return Chain(
        embedding(rng, alphabet => width), (block() for _ in 1:depth)..., LayerNorm(width),
        Dense(width => alphabet; init),
    )
end

"Convolutions want `(length, channels, batch)`, and the other layers `(channels, length, batch)`."
exchange(x) = permutedims(x, (2, 1, 3))

function cnn(rng; alphabet, width=64, depth=3)
    init = Flux.glorot_uniform(rng)
    # Padding on the left alone hides the characters that are to be predicted.
    block(dilation) = Chain(
        Conv((3,), width => width; dilation, pad=(2dilation, 0), init), BatchNorm(width, relu)
    )
    return Chain(
        embedding(rng, alphabet => width), exchange, (block(2^level) for level in 0:depth-1)...,
        exchange, Dense(width => alphabet; init),
    )
end

function lstm(rng; alphabet, width=64)
    init = Flux.glorot_uniform(rng)
    return Chain(
        embedding(rng, alphabet => width),
        LSTM(width => 2width; init_kernel=init, init_recurrent_kernel=init),
        Dense(2width => alphabet; init),
    )
end

"""
A copy of `model` whose parameters, and so its activations and gradients, are of type `T`. A
`BatchNorm` stays as it is, so that its running statistics move in `model` too.
"""
function with_eltype(T, model)
    is_leaf(x) = x isa Union{BatchNorm,AbstractArray}
    return fmap(x -> x isa Array{Float32} ? convert(Array{T}, x) : x, model; exclude=is_leaf)
end
