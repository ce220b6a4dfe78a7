# Each method here hands its call back to NNlib's general one until `override_nnlib` is called.
module TrueAttnNNlibExt

using ChainRulesCore: ChainRulesCore, HasReverseMode, NoTangent, RuleConfig, @thunk, rrule, unthunk
using Core: BFloat16
using NNlib: NNlib, ConvDims, PoolDims
using TrueAttn: TrueAttn, CPUArray, CPUTransposed, Narrow, in_float32!, is_overriding
using TrueAttn: rounded, untyped, widened

const Input{N} = Union{StridedArray{BFloat16,N},CPUArray{N}}

takes(x) = is_overriding() && (TrueAttn.is_strided(x) || x isa Union{CPUArray,CPUTransposed})

include("softmax.jl")
include("pooling.jl")
include("convolution.jl")
include("batched_mul.jl")
include("bias_act.jl")
include("scatter.jl")

end
