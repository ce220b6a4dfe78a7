# A scale that is an array. The kernels get a constant one, and q carries its derivatives.

"`q` times `given` is the kernels' q times `constant`, which is `given` unless that is tiny."
struct TrainedScale
    q::AbstractArray
    given::AbstractArray
    constant::AbstractArray
    factor::AbstractArray  # Of q: `given` over `constant`.
end

function one_scale(scale::AbstractArray)
    length(scale) == 1 || throw(ArgumentError("scale has size $(size(scale)); expected one number"))
    return reshape(primary(:scale, scale), ())
end

with_trained_scale(inputs::NamedTuple, ::Optional{Real}) = inputs, nothing

function with_trained_scale(inputs::NamedTuple, given::AbstractArray)
    (; q, scales) = inputs
    # q's derivatives grow and shrink with the constant, and must stay within q's type.
    least = sqrt(floatmin(eltype(q) === BFloat16 ? Float32 : eltype(q)))
    bounded(s) = iszero(s) ? 1.0 : abs(s) < least ? Float64(least) : Float64(s)
    constant = elementwise(bounded, sum_type(eltype(q)), scales)
    factor = elementwise((s, c) -> oftype(c, s) / c, eltype(constant), scales, constant)
    scaled = (; inputs..., q=elementwise(*, eltype(q), q, factor), scales=constant)
    return scaled, TrainedScale(q, given, constant, factor)
end

# Padding may hold anything, and must not reach the scale's derivatives.
finite(x::Real) = ifelse(isfinite(x), x, zero(x))

scale_gradients(::Nothing, d_q) = (;)

function scale_gradients((; q, given, constant, factor)::TrainedScale, d_q::AbstractArray)
    terms = elementwise((q, d, c) -> finite(q) / c * d, eltype(constant), q, d_q, constant)
    total = reshape(sum(terms; dims=ntuple(identity, ndims(q))), size(given))
    return (; q=elementwise(*, eltype(d_q), d_q, factor), scale=copied(eltype(given), total))
end

"The tangent of the kernels' q."
scaled_tangent(::Nothing, t_q, t_scale) = t_q

function scaled_tangent((; q, given, constant, factor)::TrainedScale, t_q, t_scale)
    isnothing(t_scale) || check_tangent("scale", given, t_scale)
    t_scales = isnothing(t_scale) ? false : strided(q, reshape(t_scale, ()))
    tangent(q, t, s, c, f) = t * f + finite(q) / c * s
    return elementwise(tangent, eltype(q), q, something(t_q, false), t_scales, constant, factor)
end
