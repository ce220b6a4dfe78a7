# What score and mask functions add to a call of attention.

struct Functions
    fields::NamedTuple  # Of `AttentionInputs`.
    has_score::Bool
    plan::Any  # For `captured_gradients`.
end

trace(like, keep::Bool, score_mod::Nothing, mask_mod::Nothing) = nothing

# Every call traces anew, which is the only way never to miss a changed closure.
Base.@nospecializeinfer function trace(
    like, keep::Bool, @nospecialize(score_mod), @nospecialize(mask_mod)
)
    program, plan = isnothing(score_mod) ? (Program(), nothing) : trace_score(score_mod, keep)
    isnothing(mask_mod) || add_mask!(program, mask_mod)
    real_tables, integer_tables, bool_tables = map(x -> joined(like, x), program.tables)
    fields = (; program.expressions, program.constants, real_tables, integer_tables, bool_tables)
    return Functions(fields, !isnothing(score_mod), plan)
end

function store!(
    ::Type{List}, place::Ptr{Cvoid}, ::Symbol, items::Vector, roots
) where {List<:Union{Expressions,Constants}}
    push!(roots, items)
    unsafe_store!(Ptr{List}(place), List(pointer(items), length(items)))
    return nothing
end

trained_tables(::Nothing) = nothing

function trained_tables(functions::Functions)
    return needs_tables(functions.plan) ? functions.fields.real_tables : nothing
end

"The tangent of all tables, given that of `score_mod`."
function table_tangents(functions::Optional{Functions}, tangent)
    isnothing(tangent) && return nothing
    tables = trained_tables(functions)
    t_tables = isnothing(tables) ? nothing : cotangent(tables, nothing)
    place_tangents!(t_tables, functions.plan, tangent, "score_mod")
    return t_tables
end

function_gradients(::Nothing, d_tables) = (;)

function function_gradients(functions::Functions, d_tables)
    return functions.has_score ? (; score_mod=captured_gradients(functions.plan, d_tables)) : (;)
end
