"""
    MultiHeadAttention(layer::Flux.MultiHeadAttention)
    MultiHeadAttention(dims; nheads=8, bias=false, init=glorot_uniform, dropout_prob=0.0)

A Flux layer that computes what Flux's own does, without storing the attention weights. The first
form shares the parameters of `layer`; the second takes the arguments of Flux's constructor. Both
have Flux's fields, so `Flux.state` and `Flux.loadmodel!` carry weights either way.

    (layer)(q, k, v, bias=nothing; return_weights=false, options...) -> (y, weights)
    (layer)(q, kv; options...)
    (layer)(qkv; options...)

The inputs are `(features, length, batch...)`. `weights` are Flux's if they are asked for, and else
`nothing`. `options` are `mask`, as in Flux, and those of [`attention`](@ref), such as `causal`.
"""
struct MultiHeadAttention{Q,K,V,D,O}
    nheads::Int
    q_proj::Q
    k_proj::K
    v_proj::V
    attn_drop::D
    out_proj::O
end

(layer::MultiHeadAttention)(qkv; options...) = layer(qkv, qkv, qkv; options...)
(layer::MultiHeadAttention)(q, kv; options...) = layer(q, kv, kv; options...)

function (layer::MultiHeadAttention)(
    q_in, k_in, v_in, positional_bias=nothing; return_weights::Bool=false, options...
)
    q = split_heads(layer.q_proj(q_in), layer.nheads)
    k = split_heads(layer.k_proj(k_in), layer.nheads)
    v = split_heads(layer.v_proj(v_in), layer.nheads)
    dropout, seed = dropout_and_seed(layer.attn_drop, q)
    given = (; bias=positional_bias, dropout, seed, options...)
    return_weights || return layer.out_proj(join_heads(attention(q, k, v; given...))), nothing
    seeded = (; given..., seed=fixed_seed(given))
    out = attention(q, k, v; seeded...)
    return layer.out_proj(join_heads(out)), attention_weights(q, k; seeded...)
end

"Two calls must drop the same weights."
fixed_seed((; dropout, seed)::NamedTuple) = dropout > 0 && isnothing(seed) ? rand(UInt64) : seed

function split_heads(x::AbstractArray, heads::Int)
    heads > 0 && size(x, 1) % heads == 0 || refuse_heads(size(x, 1), heads)
    return reshape(x, size(x, 1) ÷ heads, heads, Base.tail(size(x))...)
end

function refuse_heads(features, heads)
    throw(ArgumentError("nheads is $heads; expected a divisor of the projection's size, $features"))
end

function join_heads(x::AbstractArray)
    return reshape(x, size(x, 1) * size(x, 2), Base.tail(Base.tail(size(x)))...)
end

"The dropout rate and seed that the layer `drop` asks for. The Flux extension reads a `Dropout`."
dropout_and_seed(::typeof(identity), like) = (0.0, nothing)

"A seed from `rng`, left on the device of `like` so that a GPU is not waited for."
draw_seed(rng, like::AbstractArray) = reshape(rand!(rng, allocate(like, UInt64, (1,))), ())
