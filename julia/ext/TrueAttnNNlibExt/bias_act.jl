# A layer's bias and activation in Float32, where NNlib would round after each step of the formula.

function has_slope(σ)
    return hasmethod(ChainRulesCore.derivatives_given_output, Tuple{Float32,typeof(σ),Float32})
end

const ACTIVATIONS = filter(has_slope, [
    NNlib.tanh_fast, NNlib.sigmoid_fast, (getglobal(NNlib, name) for name in NNlib.ACTIVATIONS)...
])
const Activation = Union{typeof(tanh),map(typeof, ACTIVATIONS)...}

slope(σ, z) = only(only(ChainRulesCore.derivatives_given_output(σ(z), σ, z)))

activated(σ::F, x, b) where {F} = similar(x) .= rounded.(σ.(widened.(x) .+ widened.(b)))

input_gradient(::typeof(identity), x, b, dy) = TrueAttn.cotangent(x, dy)

# From the input, since the rounded output of a saturated `tanh` or `sigmoid` says its slope is 0.
function input_gradient(σ::F, x, b, dy) where {F}
    return similar(x) .= rounded.(widened.(dy) .* slope.(σ, widened.(x) .+ widened.(b)))
end

bias_gradient(::Bool, dx) = NoTangent()

function bias_gradient(b::AbstractArray, dx)
    dims = filter(d -> size(b, d) == 1, 1:ndims(dx))
    return reshape(rounded(sum(widened, dx; dims)), size(b))
end

const Bias = AbstractArray{BFloat16}

# One method for all three would be ambiguous with NNlib's for `identity` and for no bias.
for (F, B) in ((Activation, Bias), (Activation, Bool), (typeof(identity), Bias))
    @eval begin
        function NNlib.bias_act!(σ::$F, x::Array{BFloat16}, b::$B)
            is_overriding() && b !== true ||
                return invoke(NNlib.bias_act!, general_types(σ, x, b), σ, x, b)
            return copyto!(x, activated(NNlib.fast_act(σ, x), x, b))
        end

        function ChainRulesCore.rrule(
            config::RuleConfig{>:HasReverseMode}, f::typeof(NNlib.bias_act!), σ::$F,
            x::Array{BFloat16}, b::$B,
        )
            is_overriding() && b !== true && return bias_act_rule(NNlib.fast_act(σ, x), x, b)
            return invoke(rrule, general_types(config, f, σ, x, b), config, f, σ, x, b)
        end
    end
end

general_type(x) = typeof(x)
general_type(::Array{BFloat16,N}) where {N} = DenseArray{BFloat16,N}
general_types(arguments...) = Tuple{map(general_type, arguments)...}

function bias_act_rule(σ, x, b)
    function bias_act_pullback(dy)
        dx = input_gradient(σ, x, b, unthunk(dy))
        return NoTangent(), NoTangent(), dx, bias_gradient(b, dx)
    end
    return activated(σ, x, b), bias_act_pullback
end
