# Where an array's elements lie, and what to do with one whose elements have no strides.

const Float = Union{BFloat16,Float16,Float32,Float64}
const Optional{T} = Union{Nothing,T}

"The type that the library sums elements of type `T` in."
sum_type(::Type{T}) where {T} = T === Float64 ? Float64 : Float32

"The array that owns the memory behind `x`'s views and wrappers."
storage(x::AbstractArray) = parent(x) === x ? x : storage(parent(x))

"Whether the library can address the elements of `x` where they are."
is_strided(::AbstractArray) = false
is_strided(::Union{Array,Memory}) = true
is_strided(x::Union{PermutedDimsArray,Adjoint{<:Real},Transpose{<:Real}}) = is_strided(parent(x))

function is_strided(x::SubArray)
    return is_strided(parent(x)) && all(i -> i isa Union{Int,AbstractRange{Int}}, parentindices(x))
end

function is_strided(x::Union{Base.ReshapedArray,Base.ReinterpretArray})
    is_strided(parent(x)) || return false
    # Base tells only by throwing that no strides describe the new shape.
    try
        strides(x)
        return true
    catch error
        error isa ArgumentError || rethrow()
        return false
    end
end

"The address of a strided array's first element, on its device."
address(x::DenseArray) = UInt(pointer(x))
address(x::AbstractArray) = address(parent(x))

function address(x::SubArray)
    elements = sum((first.(parentindices(x)) .- 1) .* strides(parent(x)); init=0)
    return address(parent(x)) + elements * sizeof(eltype(x))
end

"An uninitialised array on the device of `like`."
function allocate(like::AbstractArray, ::Type{T}, dims::Dims) where {T}
    memory = storage(like)
    return is_strided(memory) ? similar(memory, T, dims) : Array{T}(undef, dims)
end

"Room for the gradient of `x`."
allocate(x::AbstractArray) = allocate(x, eltype(x), size(x))
allocate(::Nothing) = nothing

"""
`x` itself if it is strided and holds `T`; else a copy that is and does, on the device of `like`.
Ranges, `BitArray`s and the lazy arrays that AD makes are copied.
"""
function strided(like::AbstractArray, x::AbstractArray, ::Type{T}=eltype(x)) where {T}
    Base.require_one_based_indexing(x)
    eltype(x) === T && is_strided(x) && return x
    copy = allocate(like, T, size(x))
    # A device cannot broadcast from host memory.
    return storage(x) isa Union{Array,BitArray} ? copyto!(copy, Array{T}(x)) : (copy .= x)
end

strided(::AbstractArray, ::Nothing) = nothing

"The argument that sets a layer's type and device."
function primary(name::Symbol, x::AbstractArray)
    eltype(x) <: Float && isconcretetype(eltype(x)) || throw(ArgumentError(
        "$name has element type $(eltype(x)); expected BFloat16, Float16, Float32 or Float64"))
    return strided(x, x)
end

"Integers in a width that the library takes. Other types are left for it to refuse."
function integers(like::AbstractArray, x::AbstractArray{T}) where {T}
    is_other_width = T <: Integer && !(T <: Union{Bool,Int32,Int64})
    return strided(like, x, is_other_width ? Int64 : T)
end

integers(like::AbstractArray, x::Integer) = fill!(allocate(like, Int64, ()), x)
integers(::AbstractArray, ::Nothing) = nothing

"The gradient `dy` of the output `y`, in the type of `y`. `nothing` stands for zeros."
cotangent(y::AbstractArray, dy::AbstractArray) = strided(y, dy, eltype(y))
cotangent(y::AbstractArray, ::Nothing) = fill!(allocate(y), zero_of(eltype(y)))

"`f` of the elements of `x` and `others`, with BFloat16s widened, as an array of `T` like `x`."
function elementwise(f, ::Type{T}, x::AbstractArray, others...) where {T}
    result = allocate(x, T, size(x))
    return broadcast!((xs...) -> narrowed(T, f(map(widened, xs)...)), result, x, others...)
end

copied(::Type{T}, x::AbstractArray) where {T} = elementwise(identity, T, x)
copied(::Type, ::Nothing) = nothing

narrowed(::Type{T}, x::Real) where {T} = T(x)
narrowed(::Type{BFloat16}, x::Real) = rounded(x)

zero_of(::Type{T}) where {T} = zero(T)
# Without BFloat16s.jl the type has no methods at all.
zero_of(::Type{BFloat16}) = reinterpret(BFloat16, 0x0000)

"The dimensions of `x` that `dims` selects, in order. As in `sum`, those past the last are ignored."
selected_dims(x::AbstractArray, ::Colon) = ntuple(identity, ndims(x))

function selected_dims(x::AbstractArray, dims)
    all(d -> d isa Integer && d >= 1, dims) ||
        throw(ArgumentError("dims is $(repr(dims)); expected positive integers or `:`"))
    return filter(in(dims), selected_dims(x, :))
end

"The sizes of the dimensions that `dims` leaves: one entry for each row."
function row_sizes(x::AbstractArray, dims::Tuple)
    return map(d -> size(x, d), filter(!in(dims), selected_dims(x, :)))
end
