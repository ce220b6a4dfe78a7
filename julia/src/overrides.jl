# What the NNlib and Flux extensions put in place of those packages' BFloat16 functions.

const OVERRIDES_NNLIB = Threads.Atomic{Bool}(false)

"""
    override_nnlib(on::Bool=true)

Make NNlib's `softmax`, `logsoftmax`, `maxpool` and `meanpool`, their gradients, and so the Flux
layers that call them, use TrueAttn's kernels for strided `BFloat16` arrays. The choice holds for
the whole process. Other element types are never affected.
"""
function override_nnlib(on::Bool=true)
    OVERRIDES_NNLIB[] = on
    return nothing
end

"NNlib's `softmax!` or `logsoftmax!`, where `out` may be `x` itself."
function softmax_into!(f::Softmax, out::AbstractArray, x::AbstractArray, dims)
    launch_softmax(f, FORWARD, dims, (; x=Base.unalias(out, primary(:x, x)), y=out))
    return out
end

"""
`Flux.logitcrossentropy`, for `targets` that are class indices or have the size of `logits`. `agg` is
a reduction's name, or a function, which gets what Flux would give it: the rows' losses, with `dims`
kept as ones.
"""
function flux_logitcrossentropy(logits::AbstractArray, targets; dims, agg)
    agg isa Symbol && return logitcrossentropy(logits, targets; dims, reduction=agg)
    dims isa Colon && return agg(logitcrossentropy(logits, targets; dims, reduction=:sum))
    losses = logitcrossentropy(logits, targets; dims, reduction=:none)
    return agg(reshape(losses, reduced_size(logits, dims)))
end

reduced_size(x::AbstractArray, dims) = ntuple(d -> d in dims ? 1 : size(x, d), ndims(x))
