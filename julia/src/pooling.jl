"""
    maxpool(x, window::Tuple; pad=0, stride=window, dilation=1, ceil_mode=false)

The maximum of each window over the first one to three dimensions of `x`. Padding is skipped, and
the gradient of a tie goes to its first element.

`stride`, `dilation` and `pad` are an integer or one for each pooled dimension; `pad` may also be
two for each, `(before₁, after₁, before₂, ...)`. `ceil_mode` adds a last, overhanging window.
"""
maxpool(x, window; options...) = evaluate(maxpool, (x, window), values(options))

"""
    meanpool(x, window::Tuple; count_include_pad=true, options...)

The mean of each window. Padding counts as zeros unless `count_include_pad` is false. The other
options are those of [`maxpool`](@ref).
"""
meanpool(x, window; options...) = evaluate(meanpool, (x, window), values(options))

const Pool = Union{typeof(maxpool),typeof(meanpool)}

"An option with one value for each of `rank` pooled dimensions, as the library's array of three."
function per_dimension(name::Symbol, value, rank::Int, least::Int)
    values = value isa Integer ? ntuple(Returns(value), rank) : value
    values isa NTuple{rank,Integer} && all(>=(least), values) || throw(ArgumentError(
        "$name is $(repr(value)); expected integers of at least $least, for $rank dimensions"))
    return ntuple(i -> i <= rank ? values[rank+1-i] : 0, Val(3))
end

pool_fields(::typeof(maxpool), window; options...) = window_fields(POOL_MAX, 0, window; options...)

function pool_fields(::typeof(meanpool), window; count_include_pad::Bool=true, options...)
    return window_fields(POOL_MEAN, POOL_EXCLUDE_PADDING * !count_include_pad, window; options...)
end

function window_fields(kind, flags, window; pad=0, stride=window, dilation=1, ceil_mode::Bool=false)
    window isa Tuple && 1 <= length(window) <= 3 ||
        throw(ArgumentError("window is $(repr(window)); expected a tuple of one to three sizes"))
    rank = length(window)
    before, after = pad isa NTuple{2rank,Any} ? (pad[1:2:end], pad[2:2:end]) : (pad, pad)
    return (;
        kind, rank, flags=flags | POOL_CEIL * ceil_mode,
        window=per_dimension(:window, window, rank, 1),
        stride=per_dimension(:stride, stride, rank, 1),
        dilation=per_dimension(:dilation, dilation, rank, 1),
        padding_before=per_dimension(:pad, before, rank, 0),
        padding_after=per_dimension(:pad, after, rank, 0),
    )
end

function pooled_size(x::AbstractArray, fields::NamedTuple)
    (; rank) = fields
    ndims(x) >= rank ||
        throw(ArgumentError("x has size $(size(x)); expected at least $rank dimensions"))
    given, pooled = Int64[size(x, d) for d in rank:-1:1], zeros(Int64, rank)
    call(:trueattn_pool_sizes, pack(PoolArguments, fields), given, pooled)
    return ntuple(d -> d <= rank ? pooled[rank+1-d] : size(x, d), ndims(x))
end

function pool_gradient(x::AbstractArray, fields::NamedTuple, dy)
    d_x = allocate(x)
    d_y = strided(x, dy, eltype(x))
    launch(:trueattn_pool, x, pack(PoolArguments, (; fields..., x, d_y, d_x)), BACKWARD)
    return d_x
end

function forward(f::Pool, keep::Bool, input::AbstractArray, window; options...)
    x = primary(:x, input)
    fields = pool_fields(f, window; options...)
    y = allocate(x, eltype(x), pooled_size(x, fields))
    launch(:trueattn_pool, x, pack(PoolArguments, (; fields..., x, y)), FORWARD)
    return y, dy -> (; x=pool_gradient(x, fields, dy), window=nothing)
end
