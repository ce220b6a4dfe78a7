using Core: BFloat16
using Random: Random, Xoshiro
using TrueAttn: vjp

const NARROW = (BFloat16, Float16, Float32)
const RNG = Xoshiro(1)

const SKIPPED = String[]

"Reports a skipped test, which the summary counts under Broken."
function skip(name, reason)
    println("SKIPPED $name: $reason")
    push!(SKIPPED, name)
    @test_skip false
end

# Conversions by bits, since `Core.BFloat16` has no methods of its own.
narrow(::Type{T}, x::Real) where {T} = T(x)
narrow(T::Type, x::AbstractArray) = T[narrow(T, value) for value in x]

function narrow(::Type{BFloat16}, x::Real)
    bits = reinterpret(UInt32, Float32(x))
    return reinterpret(BFloat16, (bits + 0x7fff + (bits >> 16) & 0x1) >> 16 % UInt16)
end

wide(x::Real) = Float64(x)
wide(x::BFloat16) = Float64(reinterpret(Float32, UInt32(reinterpret(UInt16, x)) << 16))
wide(x::AbstractArray) = Float64[wide(value) for value in Array(x)]

random(T::Type, dims::Int...) = narrow(T, randn(RNG, Float64, dims))
random(dims::Int...) = random(Float64, dims...)
all_ones(dims...) = narrow(BFloat16, ones(dims...))
not_numbers(dims...) = narrow(BFloat16, fill(NaN, dims...))

"The largest relative error of one rounding to `T`."
roundoff(T) = T === BFloat16 ? 2.0^-8 : Float64(eps(T)) / 2

"""
Whether `actual` lies within `units` units of rounding of the largest `expected`. Wide types get
more, as their sums are no wider than they are.
"""
function is_close(actual, expected; units=sizeof(eltype(actual)) == 2 ? 2 : 64)
    size(actual) == size(expected) || return false
    largest = maximum(abs, filter(isfinite, [expected...]); init=0.0)
    atol = units * roundoff(eltype(actual)) * largest
    return all(map((a, e) -> isapprox(a, e; atol), wide(actual), expected))
end

"Whether each element is `expected` after one rounding, give or take the error of Float32 sums."
function is_rounded_once(actual, expected)
    rtol, atol = roundoff(eltype(actual)), 8eps(Float32) * maximum(abs, expected)
    is_near(a, e) = abs(a - e) <= rtol * abs(e) + atol
    return size(actual) == size(expected) && all(map(is_near, wide(actual), expected))
end

same_bits(a, b) = size(a) == size(b) && all(map(===, Array(a), Array(b)))

"Whether `gradient` predicts how the scalar `loss` changes along a random direction from `x`."
function is_gradient(loss, gradient, x; step=1e-6)
    direction = random(size(x)...)
    slope = (loss(x + step * direction) - loss(x - step * direction)) / 2step
    predicted = sum(gradient .* direction)
    return size(gradient) == size(x) && isapprox(predicted, slope; rtol=1e-6, atol=1e-7)
end

"The message of the `ArgumentError` that `f()` throws."
function refusal(f)
    try
        f()
    catch error
        error isa ArgumentError || rethrow()
        return error.msg
    end
    return "nothing was thrown"
end

"""
Checks the layer `f` against `reference` on Float64 `arrays`, and its gradients against finite
differences; then the other types against the Float64 run.
"""
function test_layer(f, reference, arrays::Tuple, constants...; types=(), options...)
    run(xs) = vjp(f, xs..., constants...; options...)
    y, pullback = run(arrays)
    @test is_close(y, reference(arrays...))
    @test y == f(arrays..., constants...; options...)
    dy = y isa Real ? 0.75 : random(size(y)...)
    gradients = pullback(dy)
    for (i, x) in enumerate(arrays)
        loss(moved) = sum(dy .* reference(Base.setindex(arrays, moved, i)...))
        @test is_gradient(loss, gradients[i], x)
    end
    for T in types
        narrowed, narrow_dy = map(x -> narrow(T, x), arrays), narrow(T, dy)
        y, pullback = run(narrowed)
        exact_y, exact_pullback = run(map(wide, narrowed))
        @test eltype(y) === T && is_close(y, exact_y)
        gradients, exact = pullback(narrow_dy), exact_pullback(wide(narrow_dy))
        @test all(i -> eltype(gradients[i]) === T && is_close(gradients[i], exact[i]), keys(arrays))
    end
end

function with_override(f)
    TrueAttn.override_nnlib()
    try
        f()
    finally
        TrueAttn.override_nnlib(false)
    end
end
