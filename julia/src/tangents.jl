# Forward mode.

"""
    jvp(f, tangents::NamedTuple, args...; options...) -> (y, t_y)

Compute `y = f(args...; options...)` for `attention` or `packed_attention`, and its derivative `t_y`
as the arguments move along `tangents`. Those are named like the gradients of [`vjp`](@ref), and one
that is absent or `nothing` is zero.

```julia
out, t_out = TrueAttn.jvp(attention, (; q=t_q, bias=t_bias), q, k, v; bias, causal=true)
```
"""
function jvp(::typeof(attention), tangents::NamedTuple, args...; options...)
    moving = (; (name => t for (name, t) in pairs(tangents) if !isnothing(t))...)
    for name in setdiff(keys(moving), (:q, :k, :v))
        value = get(options, name, nothing)
        is_underived(name, value) && refuse_derivative()
        name in (TRAINED..., :scale, :score_mod) && !isnothing(value) || throw(ArgumentError(
            "there is a tangent of $name, which is no float argument of the call"))
    end
    y, pass = vjp(attention, args...; options...)
    return y, push_forward(pass, moving)
end

function jvp(
    ::typeof(packed_attention), tangents::NamedTuple, q, k, v, q_starts, kv_starts; options...
)
    return jvp(attention, tangents, q, k, v; q_starts, kv_starts, options...)
end

function jvp(f, tangents::NamedTuple, args...; options...)
    throw(ArgumentError("f is $f; only attention and packed_attention have forward mode"))
end

function check_tangent(name, x::AbstractArray, tangent)
    tangent isa AbstractArray && size(tangent) == size(x) && return
    found = tangent isa AbstractArray ? "has size $(size(tangent))" : "is a $(typeof(tangent))"
    throw(ArgumentError("the tangent of $name $found; expected an array of size $(size(x))"))
end

function push_forward((; inputs, functions, outputs, scale)::Pass, moving::NamedTuple)
    direction = map(TRAINED) do name
        haskey(moving, name) || return nothing
        check_tangent(name, inputs[name], moving[name])
        return strided(inputs.q, moving[name], eltype(inputs[name]))
    end |> NamedTuple{TRAINED}
    q = scaled_tangent(scale, direction.q, get(moving, :scale, nothing))
    real_tables = table_tangents(functions, get(moving, :score_mod, nothing))
    results = map(allocate, (; outputs.out, outputs.lse))
    launch(
        :trueattn_attention_forward_tangent, inputs.q, pack_inputs(inputs, functions),
        pack(AttentionOutputs, outputs),
        pack(AttentionTangents, prefixed(:t_, (; direction..., q, real_tables))), C_NULL,
        pack(AttentionOutputs, results),
    )
    return isnothing(results.lse) ? results.out : Tuple(results)
end
