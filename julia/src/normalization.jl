"""
    layernorm(x, weight=nothing, bias=nothing; dims, eps=1e-5)

`(x - mean) / √(variance + eps) * weight + bias`, with the statistics taken over `dims`: by default
the first dimension, or as many as `weight` has. `weight` and `bias` have the sizes of those
dimensions, and any float type.
"""
function layernorm(x, weight=nothing, bias=nothing; options...)
    return evaluate(layernorm, (x, weight, bias), values(options))
end

"""
    rmsnorm(x, weight=nothing; dims, eps=1e-5)

`x / √(mean(x^2) + eps) * weight`, with the arguments of [`layernorm`](@ref).
"""
rmsnorm(x, weight=nothing; options...) = evaluate(rmsnorm, (x, weight), values(options))

"""
    batchnorm(x, weight=nothing, bias=nothing; running_mean=nothing, running_variance=nothing,
              training=true, momentum=0.1, eps=1e-5)

Normalise each channel of `x`, which is `(spatial..., channels, batch)`. The other arrays are
vectors over the channels, of any float type.

In `training` the batch's own statistics are used, and the running ones, if given, are **updated in
place**, by `momentum` of the way. Otherwise the running statistics are used.
"""
function batchnorm(x, weight=nothing, bias=nothing; options...)
    return evaluate(batchnorm, (x, weight, bias), values(options))
end

const Parameter = Optional{AbstractArray}

parameter_dims(::Nothing) = 1
parameter_dims(weight::AbstractArray) = 1:ndims(weight)

function forward(
    ::typeof(layernorm), keep::Bool, x::AbstractArray, weight::Parameter=nothing,
    bias::Parameter=nothing; dims=parameter_dims(weight), eps::Real=1e-5,
)
    return normalize(keep, x, weight, bias, dims, (; kind=NORM_LAYER, epsilon=eps))
end

function forward(
    ::typeof(rmsnorm), keep::Bool, x::AbstractArray, weight::Parameter=nothing;
    dims=parameter_dims(weight), eps::Real=1e-5,
)
    y, pullback = normalize(keep, x, weight, nothing, dims, (; kind=NORM_RMS, epsilon=eps))
    return y, dy -> pullback(dy)[(:x, :weight)]
end

function forward(
    ::typeof(batchnorm), keep::Bool, x::AbstractArray, weight::Parameter=nothing,
    bias::Parameter=nothing; running_mean::Parameter=nothing, running_variance::Parameter=nothing,
    training::Bool=true, momentum::Real=0.1, eps::Real=1e-5,
)
    ndims(x) >= 2 ||
        throw(ArgumentError("x has size $(size(x)); expected (spatial..., channels, batch)"))
    options = (;
        kind=NORM_BATCH, flags=NORM_USE_RUNNING * !training, epsilon=eps, momentum,
        running_mean=running_statistic(:running_mean, x, running_mean, training),
        running_variance=running_statistic(:running_variance, x, running_variance, training),
    )
    return normalize(keep, x, weight, bias, (1:ndims(x)-2..., ndims(x)), options)
end

function running_statistic(name::Symbol, like::AbstractArray, statistic::Parameter, training::Bool)
    operand = strided(like, statistic)
    operand === statistic || !training || throw(ArgumentError(
        "$name is a $(typeof(statistic)); expected a strided array, to be updated in place"))
    return operand
end

function normalize(keep::Bool, input::AbstractArray, weight, bias, dims, options::NamedTuple)
    x = primary(:x, input)
    y = allocate(x)
    normalized = selected_dims(x, dims)
    stats_size = (ROW_STATS, row_sizes(x, normalized)...)
    fields = (;
        options..., x, weight=strided(x, weight), bias=strided(x, bias),
        row_stats=keep ? allocate(x, sum_type(eltype(x)), stats_size) : nothing,
        axes=axis_bits(x, normalized),
    )
    launch(:trueattn_norm, x, pack(NormArguments, (; fields..., y)), FORWARD)

    function pullback(dy)
        d_x, d_weight, d_bias = map(allocate, (x, fields.weight, fields.bias))
        backward = (; fields..., d_y=cotangent(x, dy), d_x, d_weight, d_bias)
        launch(:trueattn_norm, x, pack(NormArguments, backward), BACKWARD)
        return (; x=d_x, weight=d_weight, bias=d_bias)
    end
    return y, pullback
end
