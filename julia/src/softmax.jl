"""
    softmax(x; dims=1)

The softmax over the dimensions `dims`. As in NNlib, the `Inf` entries of a row share its weight,
and a row of `-Inf` gives `NaN`.
"""
softmax(x; options...) = evaluate(softmax, (x,), values(options))

"""
    logsoftmax(x; dims=1)

The logarithm of [`softmax`](@ref), rounded once.
"""
logsoftmax(x; options...) = evaluate(logsoftmax, (x,), values(options))

const Softmax = Union{typeof(softmax),typeof(logsoftmax)}

function launch_softmax(f::Softmax, pass::Cint, dims, tensors::NamedTuple)
    like = first(tensors)
    flags = SOFTMAX_SHARE_INFINITY | SOFTMAX_LOG * (f === logsoftmax)
    axes = axis_bits(like, selected_dims(like, dims))
    launch(:trueattn_softmax, like, pack(SoftmaxArguments, (; tensors..., axes, flags)), pass)
end

"The gradient from `saved`, which holds the input `x` or, with less accuracy, the output `y`."
function softmax_gradient(f::Softmax, dims, dy, saved::NamedTuple)
    d_x = allocate(only(saved))
    launch_softmax(f, BACKWARD, dims, (; saved..., d_y=cotangent(d_x, dy), d_x))
    return d_x
end

function forward(f::Softmax, keep::Bool, input::AbstractArray; dims=1)
    x = primary(:x, input)
    y = allocate(x)
    launch_softmax(f, FORWARD, dims, (; x, y))
    return y, dy -> (; x=softmax_gradient(f, dims, dy, (; x)))
end
