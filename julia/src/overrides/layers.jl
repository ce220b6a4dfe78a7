# What the NNlib and Flux extensions put in place of those packages' BFloat16 functions.

"""
`x`, with its type hidden. Julia 1.12's compiler fails, in SparseArrays, on NNlib's softmax of what
it knows only as a `StridedArray`, and every call of unknown type would lead it there through us.
"""
untyped(x) = Ref{Any}(x)[]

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

"""
Flux's `GroupNorm` of `x`, which is `(spatial..., channels, batch)`; with one group for each
channel, its `InstanceNorm`. `weight` and `bias` are vectors over the channels, or both `nothing`.
"""
function groupnorm(x::AbstractArray{BFloat16}, groups::Integer, weight, bias; eps)
    places, channels, batch = channel_sizes(x)
    grouped = reshape(x, places * channels ÷ groups, groups * batch)
    isnothing(weight) && return reshape(layernorm(grouped; eps), size(x))
    # The kernel's own parameters are the same for every row, and these differ between groups.
    normalized = reshape(layernorm(widened(grouped); eps), places, channels, batch)
    return reshape(rounded(normalized .* widened(weight)' .+ widened(bias)'), size(x))
end

channel_sizes(x::AbstractArray) = (prod(size(x)[1:end-2]), size(x)[end-1:end]...)

"Moves the running statistics of an `InstanceNorm` towards the average of those of the samples."
function track_instances!(running_mean, running_variance, x::AbstractArray; momentum)
    isempty(x) && return nothing
    places, channels, batch = channel_sizes(x)
    means, variances = (repeat(widened(old), batch) for old in (running_mean, running_variance))
    instances = reshape(x, places, channels * batch, 1)
    batchnorm(instances; running_mean=means, running_variance=variances, momentum)
    for (running, moved) in ((running_mean, means), (running_variance, variances))
        average = sum(reshape(moved, channels, batch); dims=2) / batch
        copyto!(running, eltype(running) === BFloat16 ? rounded(average) : average)
    end
    return nothing
end
