# Indexing captured arrays with `Traced` numbers.

"Stands for a captured float array, so that even an element at a plain index has a gradient."
mutable struct Table{T,N} <: AbstractArray{T,N}
    const array::AbstractArray{T,N}
end

Base.size(table::Table) = size(table.array)
Base.axes(table::Table) = axes(table.array)

function Base.getindex(table::Table{T,N}, indices::Vararg{Int,N}) where {T,N}
    @boundscheck checkbounds(table, indices...)
    return load(table, indices)
end

# Not worth a `Traced` for each element.
Base.broadcastable(table::Table) = length(table) > MAX_EXPRESSIONS ? refuse_length() : table

contents(table::Table) = table.array
contents(array::AbstractArray) = array

const MOST_DIMENSIONS = 8

"""
Defines `getindex` of arrays of type `A` where some index is traced. There is a method for each
place of the first such index, since one method for all would also catch plain indices.
"""
macro traced_getindex(A)
    methods = map(0:MOST_DIMENSIONS-1) do count
        plain = [Symbol(:i, n) for n in 1:count]
        typed = [:($i::Integer) for i in plain]
        return :(function Base.getindex(x::$(esc(A)), $(typed...), i::Traced, rest::Real...)
            return load(x, ($(plain...), i, rest...))
        end)
    end
    return Expr(:block, methods...)
end

@traced_getindex AbstractArray

Base.getindex(x::Tuple{Vararg{Real}}, i::Traced) = load([promote(x...)...], (i,))

function Base.to_index(::Traced)
    throw(ArgumentError("score_mod or mask_mod takes a slice at a traced index; " *
                        "expected one integer for each dimension"))
end

Base.@nospecializeinfer function load(@nospecialize(x::AbstractArray), @nospecialize(indices))
    Base.require_one_based_indexing(x)
    # No user sees this: `trace_score` then goes on with the array itself.
    x isa Table || !(storage(x) isa Table) || throw(ArgumentError("a view of a Table is indexed"))
    T, count = kind(eltype(x)), length(indices)
    sizes = count == 1 ? [length(x)] : [size(x, d) for d in 1:count]
    prod(sizes) == length(x) || throw(ArgumentError(
        "an array of size $(size(x)) has $count indices; expected one, or one for each dimension"))
    length(x) < 2^31 ||
        throw(ArgumentError("a captured array has $(length(x)) elements; expected fewer than 2^31"))
    index = -1
    for d in count:-1:1
        index = Node(OP.INDEX, from_zero(lift(indices[d]), sizes[d]).node, sizes[d], index)
    end
    operation = T === Bool ? OP.LOAD_BOOL : T <: Integer ? OP.LOAD_INTEGER : OP.LOAD_REAL
    return Traced{T}(Node(operation, index, x))
end

function from_zero(index::Traced, size::Int)
    index isa Union{TracedFloat,Traced{Bool}} &&
        throw(ArgumentError("an index in score_mod or mask_mod is a $(kind(index)); " *
                            "expected an integer, as from floor(Int, x)"))
    # The library would count a negative index from the end.
    return ifelse(index < 1, size, index - 1)
end

"The type that all of `arrays` are passed in."
function common_type(arrays)
    types = unique(map(eltype, arrays))
    types[1] === Bool && return Bool
    types[1] <: Integer && return all(T -> holds(Int32, T), types) ? Int32 : Int64
    return length(types) == 1 && types[1] <: Float ? types[1] : Float64
end

"The elements of `x` as a vector of `T` without gaps, on the device of `x`."
flat(T::Type, x::AbstractArray) = vec(x isa DenseArray{T} ? x : (allocate(x, T, size(x)) .= x))

"The elements of all `tables` in one vector, on the device of `like`."
function joined(like::AbstractArray, tables::Vector{Any})
    isempty(tables) && return nothing
    arrays = Any[contents(x) for x in tables]
    T = common_type(arrays)
    parts = Any[flat(T, x) for x in arrays]
    length(parts) == 1 && device(parts[1]) == device(storage(like)) && return parts[1]
    whole, start = allocate(like, T, (sum(length, parts),)), 1
    for part in parts
        copyto!(whole, start, part, 1, length(part))
        start += length(part)
    end
    return whole
end

"The part of `whole` that belongs to the array `x`, which lies after `start` elements."
function part_of(whole::AbstractVector, start::Int, x::AbstractArray)
    part = copyto!(allocate(x, eltype(whole), (length(x),)), 1, whole, start + 1, length(x))
    return reshape(flat(eltype(x), part), size(x))
end
