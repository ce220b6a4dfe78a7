# Products and sums under `override_nnlib`, and the widening that the extensions are made of.

using LinearAlgebra: Symmetric, dot, mul!

@testset "widening is exact, and rounding is to the nearest, ties to even" begin
    # With AVX512-BF16, Julia flushes a subnormal BFloat16 to zero when it passes one to a function.
    every = collect(reinterpret(BFloat16, filter(bits -> bits & 0x7f80 != 0, 0x0000:0xffff)))
    @test isequal(TrueAttn.widened(every), wide(every))
    @test isequal(wide(TrueAttn.rounded(TrueAttn.widened(every))), wide(every))
    x = Float32[1 + 2^-8, 1 + 3 * 2^-8, 1 + 2^-8 + 2^-20, floatmax(Float32)]
    @test wide(TrueAttn.rounded(x)) == [1, 1 + 2^-6, 1 + 2^-7, Inf]
    @test all(isnan, wide(TrueAttn.rounded(reinterpret.(Float32, [0x7f800001, 0xffffffff]))))
end

@testset "a convolution of 1024 ones by 1024 ones is 1024" begin
    # In the place of NNlib's, which also sums in the type of its arrays.
    function convolve!(y, x, w)
        fill!(y, 0)
        for i in eachindex(y), k in eachindex(w)
            y[i] += x[i+length(w)-k] * w[k]
        end
    end
    x = all_ones(1024)
    @test wide(TrueAttn.in_float32!(convolve!, not_numbers(1), x, x)) == [1024]
    x, w, exact = random(BFloat16, 600), random(BFloat16, 500), zeros(101)
    convolve!(exact, wide(x), wide(w))
    @test is_rounded_once(TrueAttn.in_float32!(convolve!, not_numbers(101), x, w), exact)
end

with_override() do
    @testset "matrix products" begin
        @test wide(mul!(not_numbers(1, 2), all_ones(1, 1024), all_ones(1024, 2))) == [1024 1024]
        A, B, x = random(BFloat16, 5, 700), random(BFloat16, 700, 4), random(BFloat16, 700)
        @test same_bits(mul!(not_numbers(5, 4), A, B), TrueAttn.linear(B, A))
        for (C, left, right) in Any[
            (not_numbers(4, 5), B', transpose(A)),
            (not_numbers(5), A, x),
            (not_numbers(4), B', x),
            (view(not_numbers(10, 4), 1:2:10, :), A, view(B, 700:-1:1, :)),
            (view(not_numbers(3, 4), [3, 1], :), view(A, [5, 2], :), B),
            (not_numbers(5, 4), A, rand(RNG, Bool, 700, 4)),
            (not_numbers(5, 4), Symmetric(A[:, 1:5]), B[1:5, :]),
        ]
            @test is_rounded_once(mul!(C, left, right), wide(left) * wide(right))
        end
        @test wide(mul!(not_numbers(5, 4), A[:, 1:0], B[1:0, :])) == zeros(5, 4)
        @test_throws ["DimensionMismatch", "B (5, 700)"] mul!(not_numbers(5, 4), A, A)
        @test_throws DimensionMismatch mul!(not_numbers(4), A, x)

        C, product = random(BFloat16, 5, 4), wide(A) * wide(B)
        @test is_rounded_once(mul!(copy(C), A, B, 0.5, -3), 0.5product - 3wide(C))
        @test is_rounded_once(mul!(not_numbers(5, 4), A, B, 2, 0), 2product)
        @test same_bits(mul!(copy(C), not_numbers(5, 700), B, 0, 1), C)
        @test wide(dot(all_ones(1024), all_ones(1024))) == 1024
    end

    @testset "the products of a batch, and their sum" begin
        A, B = random(BFloat16, 3, 20, 300), random(BFloat16, 20, 14, 300)
        products(A, B) = stack(eachslice(wide(A); dims=3) .* eachslice(wide(B); dims=3))
        @test is_rounded_once(TrueAttn.summed_products(A, B), sum(products(A, B); dims=3))
        C = not_numbers(3, 14, 300)
        for (left, right) in Any[(A, B), (A[:, :, 1:1], B), (view(A, :, :, 300:-1:1), B[:, :, 1:1])]
            @test is_rounded_once(TrueAttn.multiply_batch!(C, left, right), products(left, right))
        end
        @test_throws DimensionMismatch TrueAttn.multiply_batch!(C, A, B[:, :, 1:2])
    end

    @testset "sums" begin
        x = all_ones(2, 1024)
        @test wide(sum(x)) == 2048 && wide(sum(x; dims=2)) == [1024; 1024;;]
        @test wide(sum(x'; dims=1, init=narrow(BFloat16, 8))) == [1032 1032]
        @test wide(sum!(not_numbers(2), x)) == [1024, 1024]
        @test wide(sum!(narrow(BFloat16, [8, 16]), x; init=false)) == [1032, 1040]
        @test sum(wide, x) === 2048.0
        @test wide(sum(a -> Ref{Any}(a)[], x)) == 2048
        @test wide(sum(reshape(x', 1024, 1, 2); dims=1)) == fill(1024, 1, 1, 2)
        column = view(PermutedDimsArray(x, (2, 1)), :, 1)
        @test wide(sum(column)) == wide(column' * trues(1024)) == 1024
        @test wide(TrueAttn.LinearAlgebra.dot(x', copy(x))) == 2048
    end
end
