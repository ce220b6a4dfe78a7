module TrueAttnChainRulesCoreExt

using ChainRulesCore: ChainRulesCore, AbstractZero, NoTangent, ProjectTo, RuleConfig, Tangent
using ChainRulesCore: @non_differentiable, @opt_out, @thunk, rrule, unthunk
using TrueAttn: TrueAttn, LAYERS, NoDerivative, evaluate, tangents, vjp

const Layer = Union{map(typeof, LAYERS)...}

# TrueAttn's plain pullbacks take and give `nothing` for a zero.
plain(dy) = dy
plain(::AbstractZero) = nothing
plain(dy::ChainRulesCore.AbstractThunk) = plain(unthunk(dy))
plain(dy::Union{Tuple,NamedTuple}) = map(plain, dy)
plain(dy::Tangent) = plain(ChainRulesCore.backing(dy))

tangent(x, gradient) = ProjectTo(x)(gradient)
tangent(x, ::Nothing) = NoTangent()

# Of a score function, and of the structs that it captures.
tangent(x, gradients::Tuple) = Tangent{typeof(x)}(map(tangent, x, gradients)...)

function tangent(x, gradients::NamedTuple{names}) where {names}
    fields = NamedTuple{names}(map(name -> getfield(x, name), names))
    return Tangent{typeof(x)}(; map(tangent, fields, gradients)...)
end

function ChainRulesCore.rrule(::typeof(evaluate), f::Layer, args::Tuple, options::NamedTuple)
    y, pullback = vjp(f, args...; options...)
    function evaluate_pullback(dy)
        cotangent = plain(dy)
        isnothing(cotangent) && return ntuple(Returns(NoTangent()), Val(4))
        of_args, of_options = tangents(pullback(cotangent), args, options)
        return (
            NoTangent(), NoTangent(), Tangent{typeof(args)}(map(tangent, args, of_args)...),
            Tangent{typeof(options)}(; map(tangent, options, of_options)...),
        )
    end
    return y, evaluate_pullback
end

# For those who call `rrule` themselves. It has no place for the gradient of a keyword argument, so
# AD packages, which pass a `RuleConfig`, are sent past it to the rule above.
function ChainRulesCore.rrule(f::Layer, args...; options...)
    y, pullback = rrule(evaluate, f, args, values(options))
    function layer_pullback(dy)
        of_args = pullback(dy)[3]
        return (NoTangent(), ntuple(i -> of_args[i], length(args))...)
    end
    return y, layer_pullback
end

@opt_out ChainRulesCore.rrule(::RuleConfig, ::Layer, ::Any...)

const Attention = Union{typeof(TrueAttn.attention),typeof(TrueAttn.packed_attention)}

function ChainRulesCore.frule(
    (_, _, of_args, of_options), ::typeof(evaluate), f::Attention, args::Tuple, options::NamedTuple
)
    q, k, v = something(plain(of_args), (nothing, nothing, nothing))
    moving = (; q, k, v, something(plain(of_options), (;))...)
    y, t_y = TrueAttn.jvp(f, moving, args...; options...)
    return y, y isa Tuple ? Tangent{typeof(y)}(t_y...) : t_y
end

# Like the second `rrule`, this holds keyword arguments constant.
function ChainRulesCore.frule((_, of_args...), f::Attention, args...; options...)
    moved = (NoTangent(), NoTangent(), Tuple(of_args), NoTangent())
    return ChainRulesCore.frule(moved, evaluate, f, args, values(options))
end

@opt_out ChainRulesCore.frule(::RuleConfig, ::Any, ::Attention, ::Any...)

# Reached only when AD is applied to one of the rules above.
function ChainRulesCore.rrule(::typeof(vjp), f, args...; options...)
    throw(ArgumentError("TrueAttn has no second derivative of $f"))
end

for (cast, undo) in ((:widened, :rounded), (:rounded, :widened))
    Source = cast == :widened ? Core.BFloat16 : Union{Float32,Float64}
    @eval function ChainRulesCore.rrule(::typeof(TrueAttn.$cast), x::AbstractArray{<:$Source})
        return TrueAttn.$cast(x), dy -> (NoTangent(), @thunk(TrueAttn.$undo(unthunk(dy))))
    end
end

for Projected in (Number, Real, AbstractFloat)
    @eval (::ProjectTo{<:$Projected})(x::NoDerivative) = x
end

@non_differentiable TrueAttn.fixed_seed(::Any)
@non_differentiable TrueAttn.block_mask(::Any...)
@non_differentiable TrueAttn.is_strided(::Any)
@non_differentiable TrueAttn.draw_seed(::Any, ::Any)
@non_differentiable TrueAttn.reduced_size(::Any, ::Any)
@non_differentiable TrueAttn.channel_sizes(::Any)
@non_differentiable TrueAttn.is_overriding()
@non_differentiable TrueAttn.track_instances!(::Any...)

end
