# Unlike NNlib's, these take whole arrays: they are called, not broadcast.

"""
    relu(x::AbstractArray)

`max(0, x)` for each element.
"""
relu(x) = evaluate(relu, (x,), (;))

"""
    sigmoid(x::AbstractArray)

`1 / (1 + exp(-x))` for each element.
"""
sigmoid(x) = evaluate(sigmoid, (x,), (;))

"""
    tanh(x::AbstractArray)

The hyperbolic tangent of each element. This is not `Base.tanh`, which is a matrix function.
"""
tanh(x) = evaluate(tanh, (x,), (;))

"""
    elu(x::AbstractArray; alpha=1)

`x > 0 ? x : alpha * expm1(x)` for each element.
"""
elu(x; options...) = evaluate(elu, (x,), values(options))

"""
    silu(x::AbstractArray)

`x * sigmoid(x)` for each element: NNlib's `swish`.
"""
silu(x) = evaluate(silu, (x,), (;))

"""
    gelu_erf(x::AbstractArray)

`x * Φ(x)` for each element, where `Φ` is the normal distribution function.
"""
gelu_erf(x) = evaluate(gelu_erf, (x,), (;))

"""
    gelu_tanh(x::AbstractArray)

The approximation of [`gelu_erf`](@ref) by a hyperbolic tangent: NNlib's `gelu`.
"""
gelu_tanh(x) = evaluate(gelu_tanh, (x,), (;))

const ACTIVATION_KINDS = IdDict{Function,Int}(
    relu => RELU, sigmoid => SIGMOID, tanh => TANH, elu => ELU, silu => SILU, gelu_erf => GELU,
    gelu_tanh => GELU_TANH,
)
const ACTIVATIONS = Tuple(keys(ACTIVATION_KINDS))
const Activation = Union{map(typeof, ACTIVATIONS)...}

forward(f::Activation, keep::Bool, x::AbstractArray) = activate(ACTIVATION_KINDS[f], x, 0)
forward(::typeof(elu), keep::Bool, x::AbstractArray; alpha::Real=1) = activate(ELU, x, alpha)

function activate(kind::Int, input::AbstractArray, alpha::Real)
    x = primary(:x, input)
    y = allocate(x)
    launch(:trueattn_activation, x, pack(ActivationArguments, (; x, y, kind, alpha)), FORWARD)

    function pullback(dy)
        d_x = allocate(x)
        fields = (; x, d_y=cotangent(x, dy), d_x, kind, alpha)
        launch(:trueattn_activation, x, pack(ActivationArguments, fields), BACKWARD)
        return (; x=d_x)
    end
    return y, pullback
end
