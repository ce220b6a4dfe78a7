using ChainRulesCore: ChainRulesCore, NoTangent, unthunk
using Flux
using TrueAttn

cast(::Type{T}, x) where {T} = convert(Array{T}, x)
widened(x) = cast(Float32, x)

# Zygote's own rule for a conversion would leave the gradient in the other type.
function ChainRulesCore.rrule(::typeof(cast), T, x)
    return cast(T, x), dy -> (NoTangent(), NoTangent(), cast(eltype(x), unthunk(dy)))
end

# Julia multiplies BFloat16 matrices on the CPU with BFloat16 sums, slowly, and Flux sums the
# gradient of an embedding likewise. These two layers sum in Float32 and round once.

struct Linear{W}
    weight::W
end

Linear(rng, (from, to)::Pair) = Linear(Flux.glorot_uniform(rng, to, from))

function (layer::Linear)(x::AbstractArray{T,3}) where {T}
    product = widened(layer.weight) * widened(reshape(x, size(x, 1), :))
    return reshape(cast(T, product), :, size(x, 2), size(x, 3))
end

struct Embedding{W}
    weight::W
end

function (layer::Embedding{<:AbstractMatrix{T}})(tokens::AbstractMatrix) where {T}
    return cast(T, NNlib.gather(widened(layer.weight), tokens))
end

struct Norm{W}
    weight::W
    bias::W
end

Norm(width::Int) = Norm(ones(Float32, width), zeros(Float32, width))
(layer::Norm)(x) = TrueAttn.layernorm(x, layer.weight, layer.bias)

# One for each head. They stand in for position embeddings: each head prefers nearer characters.
const ALIBI_SLOPES = Float32[1, 1 / 2, 1 / 4, 1 / 16]

struct Block{N,A,M}
    norm::N
    attention::A
    perceptron::M
end

function Block(rng; width)
    q, k, v, out = (Linear(rng, width => width) for _ in 1:4)
    attention = TrueAttn.MultiHeadAttention(length(ALIBI_SLOPES), q, k, v, Dropout(0.0), out)
    perceptron = Chain(
        Norm(width), Linear(rng, width => 4width), TrueAttn.gelu_tanh, Linear(rng, 4width => width)
    )
    return Block(Norm(width), attention, perceptron)
end

function (block::Block)(x)
    attended, _ = block.attention(block.norm(x); causal=true, alibi_slopes=ALIBI_SLOPES)
    h = x + attended
    return h + block.perceptron(h)
end

"Maps tokens, `(length, batch)`, to the logits of the next ones, `(alphabet, length, batch)`."
function transformer(rng; alphabet, width=64, depth=2)
    return Chain(
        Embedding(randn(rng, Float32, width, alphabet)),
        (Block(rng; width) for _ in 1:depth)...,
        Norm(width),
        Linear(rng, width => alphabet),
    )
end

"A copy of `model` whose parameters, and so its activations and gradients, are of type `T`."
with_eltype(T, model) = fmap(x -> x isa Array{Float32} ? cast(T, x) : x, model)
