# Which of the things that a score function holds get which gradient.
#
# The kernels differentiate by the tables that the expressions load. That is all of an array's
# gradient only if the function took nothing from it as a plain number. A `Table` in the array's
# place guarantees this. Where none fits, a second trace with NaNs in the array shows it.

@nospecialize

"The gradient of `array` lies after `start` elements of that of all tables."
struct TableGradient
    start::Int
    array::AbstractArray
end

"`x` with a `Table` for each float array, where the types allow it."
function with_tables(x)
    x isa AbstractArray && return eltype(x) <: Float ? Table{eltype(x),ndims(x)}(x) : x
    is_composite(x) && !ismutable(x) || return x
    return with_fields(x, Any[with_tables(field) for field in fields_of(x)])
end

"The program, or `nothing` if the function cannot do with what was put into it."
function attempt(score_mod)
    try
        return score_program(score_mod)
    catch error
        error isa InterruptException && rethrow()
        return nothing
    end
end

"The program and, with `keep`, the plan that `captured_gradients` follows."
function trace_score(score_mod, keep::Bool)
    staged = with_tables(score_mod)
    program = staged === score_mod ? nothing : attempt(staged)
    if isnothing(program)
        staged, program = score_mod, score_program(score_mod)
    end
    return program, keep ? plan(staged, program, Int[], staged, "score_mod") : nothing
end

"The plan for `x`, which lies at `path` in the traced function `f`."
function plan(f, program::Program, path::Vector{Int}, x, name::String)
    x isa Table && return table_gradient(program, x)
    x isa Real && return x isa Bool ? nothing : NoDerivative()
    x isa AbstractArray{<:Integer} && return nothing
    if x isa AbstractArray{<:Real}
        nans = with_nans(x)
        loaded = nans === x ? nothing : loaded_for(f, program, path, nans)
        isnothing(loaded) && return no_derivative(x)
        return isempty(loaded) ? nothing : table_gradient(program, x)
    elseif ismutable(x) || x isa AbstractArray
        nans = with_nans(x)
        nans === x || is_unread(f, program, path, nans) || refuse_mutable(name, x)
        return nothing
    end
    is_composite(x) || return nothing
    plans = Any[
        plan(f, program, [path; n], field, "$name.$(fieldname(typeof(x), n))") for
        (n, field) in enumerate(fields_of(x))
    ]
    all(isnothing, plans) && return nothing
    return x isa Tuple ? Tuple(plans) : NamedTuple{fieldnames(typeof(x))[eachindex(plans)]}(plans)
end

function table_gradient(program::Program, table)
    tables = real_tables(program)
    any(x -> x === table, tables) || return nothing
    return TableGradient(start_of!(tables, table), contents(table))
end

"""
Traces `f` with `nans` at `path`. Gives the tables whose place `nans` took, or `nothing` if anything
else changed.
"""
function loaded_for(f, program::Program, path::Vector{Int}, nans)
    other = attempt(replaced(f, path, nans))
    !isnothing(other) && other.expressions == program.expressions &&
        isequal(other.constants, program.constants) &&
        length(real_tables(other)) == length(real_tables(program)) || return nothing
    loaded = Any[]
    for (before, after) in zip(real_tables(program), real_tables(other))
        if after === nans
            push!(loaded, before)
        elseif before !== after && !isequal(Array(contents(before)), Array(contents(after)))
            return nothing
        end
    end
    return loaded
end

is_unread(f, program, path, nans) = isequal(loaded_for(f, program, path, nans), [])

# Zygote keeps the gradients of mutable objects to itself, and would drop one that a rule returned.
function refuse_mutable(name::String, x)
    what = x isa Core.Box ? "variable that is assigned more than once" : nameof(typeof(x))
    throw(ArgumentError("$name is a $what, so the floats in it can get no gradient; expected the " *
                        "function to capture them directly, as with `let`"))
end

function needs_tables(plan)
    return plan isa Union{Tuple,NamedTuple} ? any(needs_tables, plan) : plan isa TableGradient
end

"The function's gradient: a named tuple of its fields' gradients, nested like them, or `nothing`."
function captured_gradients(plan, d_tables)
    plan isa TableGradient && return part_of(d_tables, plan.start, plan.array)
    plan isa Union{Tuple,NamedTuple} || return plan
    gradients = Any[captured_gradients(x, d_tables) for x in plan]
    return plan isa Tuple ? Tuple(gradients) : NamedTuple{keys(plan)}(gradients)
end

"The reverse of `captured_gradients`: copies the function's `tangent` into that of all tables."
function place_tangents!(t_tables, plan, tangent, name::String)
    (isnothing(plan) || isnothing(tangent)) && return
    if plan isa TableGradient
        check_tangent(name, plan.array, tangent)
        part = flat(eltype(t_tables), tangent)
        copyto!(t_tables, plan.start + 1, part, 1, length(part))
    elseif plan isa Union{Tuple,NamedTuple}
        tangent isa Union{Tuple,NamedTuple} && keys(tangent) ⊆ keys(plan) || throw(ArgumentError(
            "the tangent of $name is a $(typeof(tangent)); expected the fields $(keys(plan))"))
        for (key, part) in pairs(tangent)
            place_tangents!(t_tables, plan[key], part, "$name.$key")
        end
    else
        refuse_derivative()
    end
end

@specialize
