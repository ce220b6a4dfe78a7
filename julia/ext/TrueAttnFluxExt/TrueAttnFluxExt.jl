module TrueAttnFluxExt

using ChainRulesCore: ChainRulesCore, NoTangent, @non_differentiable, ignore_derivatives
using Core: BFloat16
using Flux: Flux
using NNlib: NNlib
using Statistics: mean
using TrueAttn: TrueAttn, CPUArray, CPUInput, CPUTransposed, MultiHeadAttention, Narrow
using TrueAttn: is_overriding, rounded, widened

is_training(layer, x) = isnothing(layer.active) ? NNlib.within_gradient(x) : layer.active

include("multihead.jl")
include("crossentropy.jl")
include("layers.jl")
include("recurrent.jl")

end
