"""
    linear(x, weight, bias=nothing)

`weight * x .+ bias`, for `x` of size `(in, batch...)` and `weight` of size `(out, in)`, as in Flux's
`Dense`. `bias` is a vector, or has the size of the result. All have one element type.

Transposes and strided views are read in place. The bits of a column of the result depend on no other
column.
"""
linear(x, weight, bias=nothing) = evaluate(linear, (x, weight, bias), (;))

function forward(
    ::typeof(linear), ::Bool, input::AbstractArray, matrix::AbstractArray, bias::Parameter=nothing
)
    x = primary(:x, input)
    ndims(x) >= 1 && ndims(matrix) == 2 && size(matrix, 2) == size(x, 1) || throw(ArgumentError(
        "weight has size $(size(matrix)) and x $(size(x)); expected (out, in) and (in, batch...)"))
    weight, offsets = strided(x, matrix), strided(x, bias)
    y = allocate(x, eltype(x), (size(weight, 1), Base.tail(size(x))...))
    linear!(y, x, weight, offsets)

    function pullback(dy)
        d_x, d_weight, d_bias = map(allocate, (x, weight, offsets))
        fields = (;
            x, weight=flipped(weight), bias=offsets, d_y=cotangent(y, dy), d_x,
            d_weight=flipped(d_weight), d_bias,
        )
        launch(:trueattn_linear, x, pack(LinearArguments, fields), BACKWARD)
        return (; x=d_x, weight=d_weight, bias=d_bias)
    end
    return y, pullback
end

"`linear` of strided arrays, into `y`."
function linear!(y::AbstractArray, x::AbstractArray, weight::AbstractMatrix, bias::Parameter)
    fields = (; x, weight=flipped(weight), bias, y)
    launch(:trueattn_linear, x, pack(LinearArguments, fields), FORWARD)
end

# C's weight is (out, in) too, and dimensions are reversed on the way.
flipped(weight::AbstractMatrix) = PermutedDimsArray(weight, (2, 1))
