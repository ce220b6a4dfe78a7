# `sum` and `mean` end here, and so does the gradient of all that is broadcast, such as a bias.

takes_sum(f, x) = is_overriding() && !isempty(x) && Base.promote_op(f, BFloat16) === BFloat16

function Base.mapreduce(f::F, op::typeof(Base.add_sum), x::CPUInput; dims=:, options...) where {F}
    init = get(options, :init, false)
    takes_sum(f, x) && init isa Narrow && keys(options) ⊆ (:init,) ||
        return invoke(mapreduce, Tuple{F,typeof(op),AbstractArray}, f, op, x; dims, options...)
    return rounded(float32_sum(widened ∘ f, x, dims) .+ widened(init))
end

# Given an `init`, Base would give up summing pairwise.
float32_sum(f::F, x, ::Colon) where {F} = mapreduce(f, +, x)
float32_sum(f::F, x, dims) where {F} = mapreduce(f, +, x; dims, init=0.0f0)

function Base.sum!(f::F, out::CPUArray, x::CPUInput; init::Bool=true) where {F<:Function}
    takes_sum(f, x) || return invoke(sum!, Tuple{F,AbstractArray,AbstractArray}, f, out, x; init)
    return in_float32!(sums -> sum!(widened ∘ f, sums, x; init), out; accumulates=!init)
end
