function Flux.logitcrossentropy(
    logits::StridedArray{BFloat16}, targets::AbstractArray{<:Real}; dims=1, agg=mean
)
    check_sizes(logits, targets)
    if !TrueAttn.is_strided(logits)
        # Another maker's GPU. This is Flux's own formula, as Zygote cannot follow an `invoke`.
        return agg(-sum(targets .* NNlib.logsoftmax(TrueAttn.untyped(logits); dims); dims))
    end
    given = kernel_targets(logits, targets, dims)
    return TrueAttn.flux_logitcrossentropy(logits, given; dims, agg=fused(agg))
end

fused(::typeof(mean)) = :mean
fused(::typeof(sum)) = :sum
fused(agg) = agg

function check_sizes(logits, targets)
    all(d -> size(logits, d) == size(targets, d), 1:max(ndims(logits), ndims(targets))) && return
    throw(DimensionMismatch("targets has size $(size(targets)); expected $(size(logits))"))
end

# Flux lets the two sizes differ in trailing ones.
kernel_targets(logits, targets, dims) = reshape(targets, size(logits))

function kernel_targets(logits, targets::Flux.OneHotArray, dims)
    is_along_classes = dims == 1 && ndims(targets) == ndims(logits)
    return is_along_classes ? Flux.onecold(targets) : reshape(targets, size(logits))
end

@non_differentiable check_sizes(::Any, ::Any)
@non_differentiable kernel_targets(::Any, ::Flux.OneHotArray, ::Any)
