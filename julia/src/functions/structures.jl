# Copies of closures and other structs with some of their contents replaced.

@nospecialize

"Whether `x` is data that a function may read numbers from, as opposed to a part of Julia itself."
function is_composite(x)
    x isa Union{Tuple,NamedTuple,Pair,Core.Box} && return true
    return !(x isa Union{Real,AbstractString}) && parentmodule(typeof(x)) !== Core
end

function fields_of(x)
    fields = Any[]
    while length(fields) < nfields(x) && isdefined(x, length(fields) + 1)
        push!(fields, getfield(x, length(fields) + 1))
    end
    return fields
end

# No constructor is run: a closure has none, and that of a struct may take anything.
function construct(T::Type, fields::Vector{Any})
    return @ccall jl_new_structv(T::Any, fields::Ptr{Any}, length(fields)::UInt32)::Any
end

function are_identical(a::Vector{Any}, b::Vector{Any})
    return all(n -> a[n] === b[n], eachindex(a))
end

"A copy of `x` with `fields`, as far as its type parameters can be made to admit them."
function with_fields(x, fields::Vector{Any})
    old = fields_of(x)
    are_identical(old, fields) && return x
    x isa Tuple && return Tuple(fields)
    x isa NamedTuple && return NamedTuple{keys(x)}(Tuple(fields))
    for T in (admitting(typeof(x), old, fields), typeof(x))
        chosen = Any[fields[n] isa fieldtype(T, n) ? fields[n] : old[n] for n in eachindex(old)]
        all(n -> chosen[n] isa fieldtype(T, n), eachindex(old)) && return construct(T, chosen)
    end
end

"`T`, with other parameters for those fields whose type is one."
function admitting(T::DataType, old::Vector{Any}, fields::Vector{Any})
    general = Base.unwrap_unionall(Base.typename(T).wrapper)
    parameters = Any[T.parameters...]
    for n in eachindex(fields), (place, variable) in enumerate(general.parameters)
        fields[n] !== old[n] && fieldtype(general, n) === variable || continue
        parameters[place] = typeof(fields[n])
    end
    try
        return Core.apply_type(Base.typename(T).wrapper, parameters...)
    catch error
        error isa TypeError || rethrow()
        return T
    end
end

"`x` with `value` at the end of `path`, a list of field numbers."
function replaced(x, path::Vector{Int}, value)
    isempty(path) && return value
    fields = fields_of(x)
    fields[path[1]] = replaced(fields[path[1]], path[2:end], value)
    return with_fields(x, fields)
end

"A copy of `x`, of the same type, in which every float is NaN; `x` itself if it has none."
function with_nans(x, seen::IdDict{Any,Any}=IdDict())
    x isa AbstractFloat && return nan_of(typeof(x))
    x isa Union{Array,Memory} || is_composite(x) || return x
    haskey(seen, x) && return seen[x]
    seen[x] = x
    if x isa DenseArray{<:AbstractFloat}
        return seen[x] = fill!(similar(x), nan_of(eltype(x)))
    elseif x isa DenseArray{<:Integer}
        return x
    elseif x isa Union{Array,Memory}
        result = x
        for n in eachindex(x)
            isassigned(x, n) || continue
            element = with_nans(x[n], seen)
            element === x[n] && continue
            result === x && (result = copy(x))
            result[n] = element
        end
        return seen[x] = result
    end
    old = fields_of(x)
    fields = Any[with_nans(field, seen) for field in old]
    return seen[x] = are_identical(old, fields) ? x : construct(typeof(x), fields)
end

nan_of(T::Type) = T === BFloat16 ? reinterpret(BFloat16, 0x7fc0) : T(NaN)

@specialize
