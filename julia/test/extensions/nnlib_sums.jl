# NNlib's products, convolutions and sums under `override_nnlib`, against the same in Float64.

using BFloat16s: BFloat16s
using LinearAlgebra: dot
using NNlib: NNlib
using Zygote: Zygote

"Checks that `f` and each of its gradients are the exact ones, rounded once."
function test_rounded_once(f, arrays...; wide=wide)
    y, pullback = Zygote.pullback(f, arrays...)
    exact, exact_pullback = Zygote.pullback(f, map(wide, arrays)...)
    @test eltype(y) === BFloat16 && is_rounded_once(y, exact) && same_bits(y, f(arrays...))
    dy = random(BFloat16, size(y)...)
    for (gradient, again, expected) in zip(pullback(dy), pullback(dy), exact_pullback(wide(dy)))
        @test eltype(gradient) === BFloat16 && is_rounded_once(gradient, expected)
        @test same_bits(gradient, again)
    end
end

@testset "sums of ones stall at 256 until asked" begin
    row, line = all_ones(1, 1024), all_ones(1024, 1, 1)
    sums = Any[
        () -> row * vec(row),
        () -> row * permutedims(row),
        () -> dot(row, row),
        () -> sum(row; dims=2),
        () -> NNlib.batched_mul(all_ones(1, 1024, 1), line),
        () -> NNlib.conv(line, line),
        () -> NNlib.scatter(+, vec(row), ones(Int, 1024)),
    ]
    @test all(f -> only(f()) == 256, sums)
    @test all(f -> only(with_override(f)) === BFloat16(1024), sums)
end

with_override() do
    @testset "matrix products" begin
        A, B = random(BFloat16, 300, 400), random(BFloat16, 400, 350)
        test_rounded_once(*, A, B)
        test_rounded_once(*, A, B[:, 1])
        test_rounded_once((A, B) -> B' * transpose(A), A, B)
        test_rounded_once(muladd, A, B, A[:, 1])
        @test A * Float32.(B) isa Matrix{Float32}
    end

    @testset "batched_mul of $left by $right" for (left, right) in Any[
        ((5, 300, 3), (300, 4, 3)), ((5, 6), (6, 4, 300)), ((5, 6, 300), (6, 4)),
        ((5, 300, 2, 3), (300, 4, 2, 3)),
    ]
        test_rounded_once(NNlib.batched_mul, random(BFloat16, left...), random(BFloat16, right...))
    end

    @testset "batched_mul of transposes" begin
        product(A, B) = NNlib.batched_mul(NNlib.batched_transpose(A), NNlib.batched_adjoint(B))
        test_rounded_once(product, random(BFloat16, 300, 5, 3), random(BFloat16, 4, 300, 1))
    end

    @testset "batched_mul in place, scaled" begin
        A, B, C = (random(BFloat16, dims..., 3) for dims in ((5, 300), (300, 4), (5, 4)))
        exact = 2NNlib.batched_mul(wide(A), wide(B)) - wide(C)
        @test is_rounded_once(NNlib.batched_mul!(C, A, B, 2, -1), exact)
    end

    @testset "convolution of $x_size with $options" for (x_size, w_size, options) in Any[
        ((300, 40, 3), (9, 40, 6), (; stride=2, padding=(3, 1))),
        ((20, 17, 32, 2), (3, 4, 16, 6), (; dilation=(2, 1), padding=1, groups=2)),
        ((20, 17, 8, 1), (3, 3, 8, 4), (; stride=(1, 2), flipkernel=true)),
        ((7, 8, 9, 12, 2), (3, 2, 3, 12, 4), (; stride=(2, 1, 1), padding=1)),
    ]
        x, w = random(BFloat16, x_size...), random(BFloat16, w_size...)
        dims = NNlib.DenseConvDims(x, w; options...)
        test_rounded_once((x, w) -> NNlib.conv(x, w, dims), x, w)
        test_rounded_once((y, w) -> NNlib.∇conv_data(y, w, dims), NNlib.conv(x, w, dims), w)
    end

    @testset "depthwise convolution, scaling in place, and wrong channels" begin
        x, w = random(BFloat16, 20, 20, 4, 2), random(BFloat16, 5, 5, 2, 4)
        test_rounded_once((x, w) -> NNlib.depthwiseconv(x, w; pad=2), x, w)

        dims = NNlib.DenseConvDims(x, w; groups=2)
        y, exact = random(BFloat16, 16, 16, 4, 2), NNlib.conv(wide(x), wide(w), dims)
        scaled = NNlib.conv!(copy(y), x, w, dims; alpha=BFloat16(2), beta=BFloat16(-1))
        @test is_rounded_once(scaled, 2exact - wide(y))
        of_view = NNlib.conv!(not_numbers(size(y)...), view(x, :, :, :, 1:2), w, dims)
        @test is_rounded_once(of_view, exact)
        @test_throws DimensionMismatch NNlib.conv(x[:, :, 1:2, :], w, dims)
    end

    @testset "bias and $σ" for σ in (identity, NNlib.relu, tanh, NNlib.sigmoid, NNlib.gelu)
        x, b = narrow(BFloat16, 3random(4, 1000)), random(BFloat16, 4)
        # The formulas are NNlib's for Float32, which has its own approximation of `tanh`.
        for bias in (b, false)
            test_rounded_once(x -> NNlib.bias_act!(σ, copy(x), bias), x; wide=Array{Float32})
        end
        gradient(x, b) = Zygote.gradient(b -> sum(NNlib.bias_act!(σ, copy(x), b)), b)[1]
        @test is_close(gradient(x, b), gradient(wide(x), wide(b)))
    end

    @testset "what is broadcast or gathered" begin
        test_rounded_once((x, b) -> x .+ b, random(BFloat16, 4, 1000), random(BFloat16, 4))
        places = rand(RNG, 1:3, 1000)
        test_rounded_once(table -> NNlib.gather(table, places), random(BFloat16, 4, 3))
    end
end
