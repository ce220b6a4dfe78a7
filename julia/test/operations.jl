# Each operation of a score function against Julia's own.

"Not a closure, so that `attention` is compiled once for all operations."
struct OnTables
    f::Any
    xs::Any
    ys::Any
end

(on::OnTables)(score, b, h, i, j) = on.f(on.xs[i], on.ys[h])

"`f` of each pair, from the kernels: with one key, a row's LSE is its score."
function in_kernel(@nospecialize(f), xs, ys)
    q, k = zeros(1, length(ys), length(xs)), zeros(1, 1, 1)
    return attention(q, k, k; score_mod=OnTables(f, xs, ys), q_offset=0, return_lse=true)[2]
end

"The pairs at which the kernels differ from Julia. Where Julia throws, they are to give NaN."
function differences(@nospecialize(f), @nospecialize(xs), @nospecialize(ys))
    actual, found = in_kernel(f, xs, ys), []
    for i in 1:length(xs), h in 1:length(ys)
        expected::Float64 = try
            Float64(f(xs[i], ys[h]))
        catch error
            error isa Union{DivideError,DomainError,InexactError,BoundsError} || rethrow()
            NaN
        end
        # A score of Inf has no softmax.
        expected == Inf || isapprox(actual[i, h], expected; rtol=1e-14, nans=true) ||
            push!(found, (xs[i], ys[h], actual[i, h], expected))
    end
    return found
end

const INTEGERS = [-130, -64, -7, -2, -1, 0, 1, 2, 3, 8, 64, 65, 127, 200, 70000]
const REALS = [-Inf, -7.5, -2.5, -1.0, -0.3, 0.0, 0.1, 0.5, 1.0, 1.5, 2.5, 3.0, 300.25, NaN]

examples(T) = T === Float64 ? REALS : unique(INTEGERS .% T)

const SHARED = Any[
    +, -, *, /, div, fld, cld, rem, mod, mod1, min, max, <, <=, >, >=, ==, !=,
    (x, y) -> ifelse(x < y, x, y), (x, y) -> clamp(x, -3, 5), (x, y) -> clamp(x, 2, y),
    (x, y) -> -x, (x, y) -> abs(x), (x, y) -> sign(x), (x, y) -> x^2 + x^-1, (x, y) -> 2x + 0.5y,
]

@testset "$A and $B" for (A, B) in [(Int64, Int64), (Int8, UInt8), (UInt32, Int32), (Bool, Int16)]
    own = Any[
        &, |, xor, <<, >>, >>>, ^, (x, y) -> ~x, (x, y) -> x % Int8, (x, y) -> UInt8(x),
        (x, y) -> Bool(x), (x, y) -> Float64(x), (x, y) -> isodd(x), (x, y) -> x in -2:3,
    ]
    @testset "$f" for f in [SHARED; own]
        @test differences(f, examples(A), examples(B)) == []
    end
end

@testset "reals" begin
    finite = filter(isfinite, REALS)
    @testset "$f" for f in [SHARED; ^; (x, y) -> ℯ^x * π + 1 // 3]
        @test differences(f, finite, filter(!iszero, finite)) == []
    end
    @testset "$f" for f in Any[
        floor, ceil, trunc, round, exp, exp2, expm1, log, log2, log1p, sqrt, tanh, sin, cos, isnan,
        isfinite, Int, x -> floor(Int, x), x -> round(Int8, x), x -> (x > 1) * x, x -> max(x, 0),
    ]
        @test differences((x, y) -> f(x), REALS, [0]) == []
    end
end

@testset "indices count from 1, and never from the end" begin
    matrix, order = random(3, 4), Int16[3, 1, 2, 7]
    @testset "$n" for (n, f) in enumerate(Any[
        (x, y) -> matrix[x, y], (x, y) -> matrix[x+3y], (x, y) -> matrix[end+1-x, end],
        (x, y) -> matrix[2, order[y], x], (x, y) -> matrix'[x, y], (x, y) -> (matrix .> 0)[x, y],
        (x, y) -> view(matrix, 2:3, :)[x, y], (x, y) -> (10:10:30)[x] + (0.5, 2)[y],
    ])
        @test differences(f, collect(-4:5), collect(-1:5)) == []
    end
end
