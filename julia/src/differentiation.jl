# What the ChainRulesCore extension is made of, in plain functions.

"""
    forward(f, keep::Bool, args...; options...) -> (y, pullback)

Runs the layer `f`. Only with `keep` does it save what `pullback` needs. The pullback's gradients
start with those of `args`, in order; any after them belong to the options of the same names.
"""
function forward(f, keep::Bool, args...; options...)
    f in LAYERS || throw(ArgumentError("f is $f; expected attention or one of TrueAttn's layers"))
    given = join(["::" .* string.(typeof.(args))..., string.(keys(options), "=…")...], ", ")
    throw(ArgumentError(
        "$f($given) matches no method; TrueAttn's layers take whole arrays and are not broadcast"))
end

"""
Every layer calls this, and the AD rule is written for it. A rule for the layer itself could give
no gradient to a keyword argument, such as attention's `bias`.
"""
evaluate(f, args::Tuple, options::NamedTuple) = first(forward(f, false, args...; options...))

"""
    vjp(f, args...; options...) -> (y, pullback)

Compute `y = f(args...; options...)` for `attention` or one of the layers, with no AD package.
`pullback(dy)` returns the gradients as a `NamedTuple` under the arguments' names, with `nothing`
for an argument that was not given. That of a `score_mod` is a `NamedTuple` of what it captures.

```julia
out, pullback = TrueAttn.vjp(attention, q, k, v; bias, causal=true)
gradients = pullback(d_out)   # gradients.q, .k, .v, .bias and .sinks
```
"""
vjp(f, args...; options...) = forward(f, true, args...; options...)

"The names of attention's inputs that have this value in a column of the operand table."
inputs_where(column::Symbol, value::Symbol) = filter(x -> INPUTS[x][column] == value, keys(INPUTS))

"The options that change a layer's result smoothly, yet have no derivative here."
const UNDERIVED = (:softcap, :class_weights, :label_smoothing, :alpha, :eps)

is_underived(name::Symbol, value) = name in UNDERIVED || name == :scale && value isa Real

"""
Stands for a derivative that is not implemented. An AD package cannot tell a rule whether an option
is trained or constant, and reads a missing gradient as zero. This passes through its arithmetic
like a NaN, so a constant does no harm, and throws once something tries to use it as a number.
"""
struct NoDerivative <: Real end

Base.promote_rule(::Type{NoDerivative}, ::Type{<:Real}) = NoDerivative
Base.convert(::Type{NoDerivative}, ::Number) = NoDerivative()
Base.:-(x::NoDerivative) = x
Base.iszero(::NoDerivative) = false

for operator in (:+, :-, :*, :/)
    @eval Base.$operator(x::NoDerivative, ::NoDerivative) = x
end

function refuse_derivative()
    names = join(UNDERIVED, ", ", " or ")
    throw(ArgumentError("TrueAttn has no derivative with respect to $names, " *
                        "to paged keys and values, to a scale that is a number, or to what " *
                        "score_mod uses as one; keep them constant, or make the last two arrays"))
end

(::Type{<:AbstractFloat})(::NoDerivative) = refuse_derivative()
Base.abs(::NoDerivative) = refuse_derivative()
Base.abs2(::NoDerivative) = refuse_derivative()
Base.show(io::IO, ::NoDerivative) = print(io, "(derivative not implemented)")

no_derivative(::Nothing) = nothing
no_derivative(::Real) = NoDerivative()
no_derivative(x::AbstractArray) = fill(NoDerivative(), size(x))

"Sorts a pullback's `gradients` into a tuple like `args` and a named tuple like `options`."
function tangents(gradients::NamedTuple, args::Tuple, options::NamedTuple)
    of_options = map(keys(options), values(options)) do name, value
        return is_underived(name, value) ? no_derivative(value) : get(gradients, name, nothing)
    end
    return ntuple(i -> gradients[i], length(args)), NamedTuple{keys(options)}(of_options)
end
