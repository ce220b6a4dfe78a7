"""
Fused attention and the layers around it, for `Core.BFloat16`, `Float16`, `Float32` and `Float64`
arrays: sums in at least `Float32`, one rounding, and the same bits on every run.

Start with [`attention`](@ref). The other names are public but not exported, since NNlib and Flux
export the same ones.
"""
module TrueAttn

using Core: BFloat16
using Libdl: Libdl
using LinearAlgebra: LinearAlgebra, Adjoint, Transpose
using Random: rand!

export attention, packed_attention, attention_weights, block_mask
public softmax, logsoftmax, logitcrossentropy, maxpool, meanpool, layernorm, rmsnorm, batchnorm
public relu, sigmoid, tanh, elu, silu, gelu_erf, gelu_tanh, linear
public MultiHeadAttention, vjp, jvp, override_nnlib, missing_flags, set_num_threads
public library_path, LibraryError

include("library.jl")
include("widening.jl")
include("arrays.jl")
include("abi.jl")
include("operands.jl")
include("call.jl")
include("differentiation.jl")

include("functions/traced.jl")
include("functions/operations.jl")
include("functions/tables.jl")
include("functions/program.jl")
include("functions/structures.jl")
include("functions/captures.jl")
include("functions/arguments.jl")
include("functions/block_mask.jl")

include("scale.jl")
include("attention.jl")
include("tangents.jl")
include("weights.jl")
include("softmax.jl")
include("crossentropy.jl")
include("activations.jl")
include("pooling.jl")
include("normalization.jl")
include("linear.jl")

include("multihead.jl")

include("overrides/switch.jl")
include("overrides/products.jl")
include("overrides/sums.jl")
include("overrides/layers.jl")

"The functions that have a method of `forward`."
const LAYERS = (
    attention, packed_attention, softmax, logsoftmax, logitcrossentropy, ACTIVATIONS..., maxpool,
    meanpool, layernorm, rmsnorm, batchnorm, linear, attention_weights,
)

end
