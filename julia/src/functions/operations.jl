# Julia's arithmetic on `Traced` numbers, in the library's operations.

function arithmetic(f, operation::Int, x, y)
    return wrapped(result_kind(f, kind(x), kind(y)), apply(Int64, operation, x, y))
end

binary(::typeof(+), x, y) = arithmetic(+, OP.ADD, x, y)
binary(::typeof(-), x, y) = arithmetic(-, OP.SUBTRACT, x, y)
binary(::typeof(/), x, y) = apply(AbstractFloat, OP.DIVIDE, x, y)
binary(::typeof(fld), x, y) = arithmetic(fld, OP.FLOOR_DIVIDE, x, y)
binary(::typeof(rem), x, y) = arithmetic(rem, OP.TRUNC_REMAINDER, x, y)
binary(::typeof(mod), x, y) = arithmetic(mod, OP.FLOOR_REMAINDER, x, y)
binary(::typeof(<), x, y) = apply(Bool, OP.LESS, x, y)
binary(::typeof(<=), x, y) = apply(Bool, OP.LESS_EQUAL, x, y)
binary(::typeof(==), x, y) = apply(Bool, OP.EQUAL, x, y)
binary(::typeof(!=), x, y) = apply(Bool, OP.NOT_EQUAL, x, y)

function binary(::typeof(*), x, y)
    # `false` is a strong zero: `false * Inf == 0`.
    x isa Traced{Bool} && y isa TracedFloat && return choose(AbstractFloat, x, y, 0.0)
    x isa TracedFloat && y isa Traced{Bool} && return y * x
    return arithmetic(*, OP.MULTIPLY, x, y)
end

function binary(::typeof(div), x, y)
    x isa TracedInteger && y isa TracedInteger && return arithmetic(div, OP.TRUNC_DIVIDE, x, y)
    # Julia's quotient goes with the remainder, so `1 ÷ 0.1` is 9 although `1 / 0.1` is 10.
    return ifelse((x < 0) == (y < 0), fld(x, y), cld(x, y))
end

function binary(::typeof(cld), x, y)
    x isa TracedInteger && y isa TracedInteger || return -fld(-float(x), y)
    quotient = apply(Int64, OP.FLOOR_DIVIDE, x, y) + (apply(Int64, OP.FLOOR_REMAINDER, x, y) != 0)
    return wrapped(result_kind(cld, kind(x), kind(y)), quotient)
end

function binary(f::Union{typeof(min),typeof(max)}, x, y)
    T = promoted(kind(x), kind(y))
    T === Bool && return f === min ? x & y : x | y
    return apply(T, f === min ? OP.MINIMUM : OP.MAXIMUM, cast(T, x), cast(T, y))
end

function binary(::typeof(^), x, y)
    x isa TracedInteger && y isa TracedInteger || return apply(AbstractFloat, OP.POWER, x, y)
    power = arithmetic(^, OP.POWER, x, ifelse(y < 0, y & 1, y))
    return provided((y >= 0) | (x == 1) | (-x == 1), power)
end

function binary(f::Union{typeof(&),typeof(|),typeof(xor)}, x, y)
    x isa TracedInteger && y isa TracedInteger || throw(MethodError(f, (x, y)))
    return arithmetic(f, f === (&) ? OP.AND : f === (|) ? OP.OR : OP.XOR, x, y)
end

function binary(f::Union{typeof(<<),typeof(>>),typeof(>>>)}, x, y)
    x isa TracedInteger && y isa TracedInteger || throw(MethodError(f, (x, y)))
    T, count = result_kind(f, kind(x), Int), Int64(y)
    left(n) = apply(Int64, OP.SHIFT_LEFT, x, n)
    right(n) = f === (>>>) ? unsigned_shift(T, x, n) : apply(Int64, OP.SHIFT_RIGHT, x, n)
    along, against = f === (<<) ? (left, right) : (right, left)
    return wrapped(T, ifelse(count >= 0, along(count), against(-count)))
end

function unsigned_shift(T::Type, x::Traced, count::Traced)
    T === Int64 || return apply(Int64, OP.SHIFT_RIGHT, wrapped(unsigned(T), x), count)
    halved = apply(Int64, OP.SHIFT_RIGHT, x, 1) & typemax(Int64)
    return ifelse(count == 0, x, apply(Int64, OP.SHIFT_RIGHT, halved, count - 1))
end

# One method for each family of numbers, as a method for their union would be ambiguous with Base's.
for f in (
    :+, :-, :*, :/, :^, :div, :fld, :cld, :rem, :mod, :min, :max, :<, :<=, :(==), :!=, :&, :|, :xor,
    :<<, :>>, :>>>,
)
    @eval Base.$f(x::Traced, y::Traced) = binary($f, x, y)
    for Family in Base.uniontypes(Plain)
        @eval Base.$f(x::Traced, y::$Family) = binary($f, x, lift(y))
        @eval Base.$f(x::$Family, y::Traced) = binary($f, lift(x), y)
    end
end

Base.:^(::Irrational{:ℯ}, x::Traced) = exp(x)
Base.:-(x::Traced) = zero(x) - x
Base.:-(x::TracedFloat) = apply(AbstractFloat, OP.NEGATE, x)
Base.:!(x::Traced{Bool}) = x == 0
Base.:~(x::Traced{Bool}) = !x
Base.:~(x::TracedInteger) = wrapped(kind(x), x ⊻ -1)
Base.rem(x::TracedInteger, T::Type{<:Integer}) = T === Bool ? isodd(x) : wrapped(kind(T), x)
Base.abs(x::TracedInteger) = wrapped(kind(x), apply(Int64, OP.ABS, x))

# The slope at 0 is that of the right side. With a slope of 0, formulas that branch on `x >= 0`,
# such as NNlib's sigmoid, would have a false gradient there.
Base.abs(x::TracedFloat) = ifelse(x < 0, -x, x + 0.0)

for f in (:exp, :exp2, :expm1, :log, :log2, :log1p, :sqrt, :tanh, :sin, :cos)
    @eval Base.$f(x::Traced) = apply(AbstractFloat, $(OP[Symbol(uppercase(string(f)))]), x)
end

Base.isnan(x::Traced) = x != x
Base.isinf(x::Traced) = abs(x) == Inf
Base.isfinite(x::Traced) = abs(x) < Inf
Base.signbit(x::TracedFloat) = (x < 0) | (1 / x < 0)
Base.iseven(x::Traced) = mod(x, 2) == 0
Base.isodd(x::Traced) = mod(x, 2) == 1
Base.in(x::TracedInteger, range::AbstractUnitRange{<:Integer}) =
    (first(range) <= x) & (x <= last(range))

function Base.ifelse(condition::Traced{Bool}, x, y)
    x, y = lift(x), lift(y)
    T = promoted(kind(x), kind(y))
    fits = T === AbstractFloat || holds(T, kind(x)) && holds(T, kind(y))
    return choose(fits ? T : Int64, condition, x, y)
end

Base.clamp(x::Traced, low::Real, high::Real) = clamped(x, low, high)
Base.clamp(x::Plain, low::Traced, high::Real) = clamped(x, low, high)
Base.clamp(x::Plain, low::Plain, high::Traced) = clamped(x, low, high)

function clamped(x, low, high)
    T = reduce(promoted, map(kind ∘ lift, (x, low, high)))
    # From this form the kernels can tell the bounds, and so need not check an index.
    T <: Signed && (low <= high) === true && return min(max(cast(T, lift(x)), low), high)
    to_result(y) = cast(T, lift(y))
    return ifelse(x > high, to_result(high), ifelse(x < low, to_result(low), to_result(x)))
end

Base.round(x::Traced, mode::RoundingMode) = x isa TracedInteger ? x : rounded(x, mode)

rounded(x, ::RoundingMode{:Down}) = apply(AbstractFloat, OP.FLOOR, x)
rounded(x, ::RoundingMode{:Up}) = -floor(-x)
rounded(x, ::RoundingMode{:ToZero}) = ifelse(x < 0, ceil(x), floor(x))
rounded(x, mode::RoundingMode) = throw(MethodError(round, (x, mode)))

function rounded(x, ::RoundingMode{:Nearest})
    below = floor(x)
    rest = x - below
    return below + ((rest > 0.5) | (rest == 0.5) & isodd(below))
end
