# `sum` and `mean` end here, and so does the gradient of all that is broadcast, such as a bias.

function takes_sum(f, x)
    is_overriding() && !isempty(x) || return false
    T = Base.promote_op(f, BFloat16)
    T === BFloat16 && return true
    # Where the compiler cannot tell, the terms do.
    return BFloat16 <: T && any(a -> f(a) isa BFloat16, x) && all(a -> f(a) isa Narrow, x)
end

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
