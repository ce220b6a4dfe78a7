# Filling in the C structs and calling the library with them.
#
# Every array is described with its dimensions reversed: Julia's (D, H, T, B) is then C's
# (B, T, H, D) over the same memory, and the two languages' rules of broadcasting agree.

const THREADS = Threads.Atomic{Int}(0)

"""
    set_num_threads(n)

Let later CPU calls use at most `n` threads; `0` returns to OpenMP's default, which follows
`OMP_NUM_THREADS`. These are not Julia's threads. Results do not depend on their number.
"""
function set_num_threads(n::Integer)
    n >= 0 || throw(ArgumentError("n is $n; expected a number of threads, or 0 for the default"))
    THREADS[] = n
    return nothing
end

# An extension adds a kind of device with methods of these three and of `is_strided`.
device(::AbstractArray) = CPU
stream(::AbstractArray) = UInt(0)
release(::AbstractArray) = nothing

"The bits that stand for the dimensions `dims` of `x` in the library's `axes`."
axis_bits(x::AbstractArray, dims::Tuple) = sum(d -> 1 << (ndims(x) - d), dims; init=0)

"A C struct, with the Julia objects that its pointers lead to."
struct Packed{S}
    value::Base.RefValue{S}
    roots::Vector{Any}
end

Base.cconvert(::Type{Ptr{Cvoid}}, packed::Packed) = packed
Base.unsafe_convert(P::Type{Ptr{Cvoid}}, packed::Packed) = Base.unsafe_convert(P, packed.value)

"""
The C struct `S` with the given fields; the others, and those that are `nothing`, are zero. Not
specialised, or each combination of options would be compiled anew.
"""
Base.@nospecializeinfer function pack(::Type{S}, @nospecialize(fields::NamedTuple)) where {S}
    packed = Packed(Ref{S}(), Any[])
    GC.@preserve packed begin
        start = Base.unsafe_convert(Ptr{Cvoid}, packed)
        Libc.memset(start, 0, sizeof(S))
        unsafe_store!(Ptr{Csize_t}(start), sizeof(S))
        for i in 1:nfields(fields)
            name, value = fieldname(typeof(fields), i)::Symbol, getfield(fields, i)
            isnothing(value) && continue
            field = Base.fieldindex(S, name)
            store!(fieldtype(S, field), start + fieldoffset(S, field), name, value, packed.roots)
        end
    end
    return packed
end

function store!(::Type{F}, place::Ptr{Cvoid}, name::Symbol, value, roots) where {F}
    converted = try
        convert(F, value)
    catch error
        error isa InexactError || rethrow()
        throw(ArgumentError("$name is $value; expected it to fit in $F"))
    end
    unsafe_store!(Ptr{F}(place), converted)
    return nothing
end

function store!(::Type{Ptr{Tensor}}, place::Ptr{Cvoid}, name::Symbol, x::AbstractArray, roots)
    T, N = eltype(x), ndims(x)
    haskey(TYPE_CODES, T) ||
        throw(ArgumentError("$name has element type $T, which no argument of TrueAttn may have"))
    layout = Int64[reverse(size(x))..., reverse(strides(x))...]
    tensor = Ref(Tensor(
        address(x), device(storage(x)), N, DType(TYPE_CODES[T], 8sizeof(T), 1),
        pointer(layout), pointer(layout, N + 1), 0,
    ))
    push!(roots, x, layout, tensor)
    unsafe_store!(Ptr{Ptr{Tensor}}(place), Base.unsafe_convert(Ptr{Tensor}, tensor))
    return nothing
end

"Moves the tensor in the field `name` of `packed` by a number of bytes."
function advance!(packed::Packed, name::Symbol, bytes::Int)
    GC.@preserve packed begin
        data = Ptr{UInt}(getfield(packed.value[], name)::Ptr{Tensor})  # A tensor's first field.
        unsafe_store!(data, unsafe_load(data) + bytes % UInt)
    end
end

"""
Calls the function `name`, whose arguments are pointers or a pass, and throws if it fails. Other
threads may collect garbage meanwhile.
"""
call(name::Symbol, arguments...) = checked(f -> c_call(f, arguments...), name)

@generated function c_call(f::Ptr{Cvoid}, arguments...)
    typed = [:(arguments[$i]::$(A === Cint ? A : Ptr{Cvoid})) for (i, A) in enumerate(arguments)]
    return :(@ccall gc_safe = true $(Expr(:$, :f))($(typed...))::Cint)
end

function context(like::AbstractArray, workspace::Optional{AbstractVector{UInt8}}=nothing)
    start, bytes = isnothing(workspace) ? (UInt(0), 0) : (address(workspace), length(workspace))
    return Ref(Context(sizeof(Context), start, bytes, stream(storage(like)), THREADS[], 0))
end

"Calls the function `name` on the device of `like`, with the workspace that it asks for."
function launch(name::Symbol, like::AbstractArray, arguments...)
    return with_context(context -> call(name, arguments..., context), name, like, arguments...)
end

"Calls `f` with a context that serves the function `name` for these arguments, at any addresses."
function with_context(f, name::Symbol, like::AbstractArray, arguments...)
    bytes = Ref{Csize_t}(0)
    call(Symbol(name, :_workspace), arguments..., context(like), bytes)
    bytes[] == 0 && return f(context(like))
    workspace = allocate(like, UInt8, (Int(bytes[]),))
    GC.@preserve workspace f(context(like, workspace))
    release(workspace)
    return nothing
end
