# Flux's dense and normalisation layers on TrueAttn's kernels, under `override_nnlib`.

"""
An array that no method here matches, so that a layer runs Flux's own. Zygote cannot follow an
`invoke`.
"""
struct Unclaimed{N,A<:AbstractArray{BFloat16,N}} <: AbstractArray{BFloat16,N}
    parent::A
end

Base.size(x::Unclaimed) = size(x.parent)
Base.IndexStyle(::Type{Unclaimed{N,A}}) where {N,A} = IndexStyle(A)
Base.@propagate_inbounds Base.getindex(x::Unclaimed, i::Int...) = x.parent[i...]

function ChainRulesCore.rrule(::Type{Unclaimed}, x::AbstractArray)
    return Unclaimed(x), dy -> (NoTangent(), dy)
end

const Features = Union{CPUArray{1},CPUArray{2},CPUTransposed}
const Normalizable = Union{CPUInput,NNlib.BatchedAdjOrTrans{BFloat16,<:CPUArray}}
const NORM_LAYERS = (Flux.LayerNorm, Flux.BatchNorm, Flux.InstanceNorm, Flux.GroupNorm)

for (Layer, Input) in (
    (Flux.Dense{<:Any,Matrix{BFloat16}}, Features),
    ((Layer, Normalizable) for Layer in NORM_LAYERS)...,
)
    @eval (layer::$Layer)(x::$Input) = is_overriding() ? apply(layer, x) : layer(Unclaimed(x))
end

activate(σ, y) = NNlib.bias_act!(σ, y, false)

"Flux writes `false` for no bias."
parameter(x) = x isa Bool ? nothing : x

function apply(layer::Flux.Dense, x)
    Flux._size_check(layer, x, 1 => size(layer.weight, 2))
    return activate(layer.σ, TrueAttn.linear(x, layer.weight, parameter(layer.bias)))
end

# Up to 0.16.10, Flux adds the square of ϵ to the variance.
const EPSILON_POWER = pkgversion(Flux) < v"0.16.11" ? 2 : 1

variance_epsilon(ϵ) = Float64(widened(ϵ))^EPSILON_POWER

function Flux.normalise(x::Normalizable; dims=ndims(x), eps=1.0f-5)
    is_overriding() || return Flux.normalise(Unclaimed(x); dims, eps)
    return TrueAttn.layernorm(x; dims, eps=ignore_derivatives(() -> variance_epsilon(eps)))
end

function apply(layer::Flux.LayerNorm, x)
    options = ignore_derivatives() do
        foreach(pair -> layer.affine && Flux._size_check(layer, x, pair), pairs(layer.size))
        return (; dims=1:length(layer.size), eps=variance_epsilon(layer.ϵ))
    end
    layer.affine || return activate(layer.λ, TrueAttn.layernorm(x; options...))
    (; scale, bias, σ) = layer.diag
    return activate(σ, TrueAttn.layernorm(x, scale, parameter(bias); options...))
end

function apply(layer::Union{Flux.BatchNorm,Flux.InstanceNorm,Flux.GroupNorm}, x)
    Flux._size_check(layer, x, ndims(x) - 1 => layer.chs)
    training = !layer.track_stats || is_training(layer, x)
    return activate(layer.λ, normalize(layer, x, statistics(layer, training)))
end

function statistics(layer, training::Bool)
    (; μ, σ², momentum, ϵ) = layer
    return (; running_mean=μ, running_variance=σ², training, momentum, eps=ϵ)
end

@non_differentiable statistics(::Any, ::Any)

function normalize(layer::Flux.BatchNorm, x, options)
    return TrueAttn.batchnorm(x, layer.γ, layer.β; options...)
end

function normalize(layer::Flux.GroupNorm, x, options)
    return TrueAttn.groupnorm(x, layer.G, layer.γ, layer.β; options.eps)
end

function normalize(layer::Flux.InstanceNorm, x, options)
    (; running_mean, running_variance, training, momentum, eps) = options
    training || return TrueAttn.batchnorm(x, layer.γ, layer.β; options...)
    layer.track_stats && TrueAttn.track_instances!(running_mean, running_variance, x; momentum)
    return TrueAttn.groupnorm(x, layer.chs, layer.γ, layer.β; eps)
end
