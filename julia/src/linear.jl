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
    weight = strided(x, matrix)
    y = allocate(x, eltype(x), (size(weight, 1), Base.tail(size(x))...))
    # C's weight is (out, in) too, and dimensions are reversed on the way.
    flipped(w) = PermutedDimsArray(w, (2, 1))
    fields = (; x, weight=flipped(weight), bias=strided(x, bias))
    launch(:trueattn_linear, x, pack(LinearArguments, (; fields..., y)), FORWARD)

    function pullback(dy)
        d_x, d_weight, d_bias = map(allocate, (x, weight, fields.bias))
        backward = (; fields..., d_y=cotangent(y, dy), d_x, d_weight=flipped(d_weight), d_bias)
        launch(:trueattn_linear, x, pack(LinearArguments, backward), BACKWARD)
        return (; x=d_x, weight=d_weight, bias=d_bias)
    end
    return y, pullback
end
