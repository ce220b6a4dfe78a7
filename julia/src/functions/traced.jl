# The stand-in for a number in a score or mask function, and its conversions.

const MAX_EXPRESSIONS = 1024

const TracedIntegers = Union{Bool,Int8,Int16,Int32,Int64,UInt8,UInt16,UInt32}
const PlainReals = Union{AbstractFloat,Rational,AbstractIrrational}
const Plain = Union{Integer,PlainReals}

"One of the library's expressions. An operand is a `Node`, a number or a table."
mutable struct Node
    const operation::Int
    const operands::Vector{Any}
    const depth::Int
end

function Node(operation::Int, @nospecialize(operands...))
    depth = 1
    for x in operands
        x isa Node && (depth = max(depth, x.depth + 1))
    end
    depth > MAX_EXPRESSIONS && refuse_length()
    return Node(operation, Any[operands...], depth)
end

function refuse_length()
    throw(ArgumentError("score_mod and mask_mod have over $MAX_EXPRESSIONS operations together; " *
                        "expected fewer, as with a table that is computed beforehand"))
end

"A number that only the kernel knows. `T` is an integer type, or `AbstractFloat` for any float."
struct Traced{T} <: Real
    node::Node
    Traced{T}(node::Node) where {T} = new{T}(node)
end

const TracedInteger = Traced{<:Integer}
const TracedFloat = Traced{AbstractFloat}

Base.show(io::IO, ::Traced{T}) where {T} = print(io, "(traced ", T, ")")

kind(::Traced{T}) where {T} = T
kind(::Type{<:PlainReals}) = AbstractFloat

function kind(T::Type)
    T <: TracedIntegers && isconcretetype(T) && return T
    throw(ArgumentError("score_mod or mask_mod uses a value of type $T; expected floats, Bool, " *
                        "or integers that fit in Int64"))
end

lift(x::Traced) = x
lift(x::PlainReals) = TracedFloat(Node(OP.REAL, Float64(x)))
lift(@nospecialize(x)) = Traced{kind(typeof(x))}(Node(OP.INTEGER, Int64(x)))

"The library's `operation`, whose result is known to be a `T`."
apply(T::Type, operation::Int, x) = Traced{T}(Node(operation, lift(x).node))
apply(T::Type, operation::Int, x, y) = Traced{T}(Node(operation, lift(x).node, lift(y).node))

retyped(T::Type, x::Traced) = Traced{T}(x.node)

"`x % T`, where the library has computed `x` in 64 bits."
function wrapped(T::Type, x::Traced)
    T in (AbstractFloat, Int64, Bool) && return retyped(T, x)
    return Traced{T}(Node(OP.WRAP, x.node, 8sizeof(T), Int(T <: Signed)))
end

function choose(T::Type, condition::Traced{Bool}, x, y)
    return Traced{T}(Node(OP.WHERE, condition.node, lift(x).node, lift(y).node))
end

"Where Julia would throw, a kernel cannot. A division by zero makes the row NaN."
provided(condition, x::Traced) = choose(kind(x), condition, x, apply(Int, OP.TRUNC_DIVIDE, 0, 0))

cast(::Type{AbstractFloat}, x::TracedFloat) = x
cast(::Type{AbstractFloat}, x::TracedInteger) = apply(AbstractFloat, OP.TO_REAL, x)

holds(T::Type, Other::Type) = typemin(T) <= typemin(Other) && typemax(Other) <= typemax(T)

function cast(T::Type{<:Integer}, x::TracedInteger)
    holds(T, kind(x)) && return retyped(T, x)
    return provided((typemin(T) <= x) & (x <= typemax(T)), T === Bool ? x != 0 : retyped(T, x))
end

function cast(T::Type{<:Integer}, x::TracedFloat)
    fits = (-0x1p63 <= x) & (x < 0x1p63)
    is_whole = x.node.operation == OP.FLOOR ? fits : fits & (floor(x) == x)
    return cast(T, provided(is_whole, apply(Int64, OP.TO_INTEGER, x)))
end

for T in (Base.uniontypes(TracedIntegers)..., Base.uniontypes(Float)..., AbstractFloat)
    @eval (::Type{$T})(x::Traced) = cast(kind($T), x)
    @eval Base.convert(::Type{$T}, x::Traced) = cast(kind($T), x)
end

Traced{T}(x::Traced) where {T} = cast(T, x)
Traced{T}(x::Union{TracedIntegers,Float}) where {T} = cast(T, lift(x))
Base.convert(::Type{Traced{T}}, x::Traced) where {T} = cast(T, x)
Base.convert(::Type{Traced{T}}, x::Plain) where {T} = cast(T, lift(x))

"The kind of `f(x, y)` by Julia's own rules."
function result_kind(f, A::Type, B::Type)
    return A === AbstractFloat || B === AbstractFloat ? AbstractFloat : kind(typeof(f(A(1), B(1))))
end

promoted(A::Type, B::Type) = result_kind(first ∘ promote, A, B)

Base.promote_rule(::Type{Traced{A}}, ::Type{Traced{B}}) where {A,B} = Traced{promoted(A, B)}

function Base.promote_rule(::Type{Traced{A}}, ::Type{B}) where {A,B<:Plain}
    return Traced{promoted(A, kind(B))}
end

Base.zero(::Type{Traced{T}}) where {T} = convert(Traced{T}, false)
Base.one(::Type{Traced{T}}) where {T} = convert(Traced{T}, true)
Base.float(::Type{<:Traced}) = TracedFloat
Base.typemin(::Type{Traced{T}}) where {T} = lift(T === AbstractFloat ? -Inf : typemin(T))
Base.typemax(::Type{Traced{T}}) where {T} = lift(T === AbstractFloat ? Inf : typemax(T))
