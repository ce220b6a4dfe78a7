using BFloat16s: BFloat16s
using CUDA: CUDA, CuArray
using Flux: Flux
using NNlib: NNlib

on_gpu(x) = x isa Array ? CuArray(x) : x

function test_against_cpu(f, args...; options...)
    expected, expected_pullback = vjp(f, args...; options...)
    y, pullback = vjp(f, map(on_gpu, args)...; map(on_gpu, values(options))...)
    @test y isa Union{CuArray,Real} && is_close(y, wide(expected); units=4)
    for (gradient, on_cpu) in zip(pullback(on_gpu(expected)), expected_pullback(expected))
        isnothing(on_cpu) || @test gradient isa CuArray && is_close(gradient, wide(on_cpu); units=4)
    end
end

if !CUDA.functional()
    skip("cuda", "no GPU")
else
    @testset "the layers agree with the CPU" begin
        q, kv = random(BFloat16, 16, 4, 9, 2), random(BFloat16, 16, 2, 9, 2)
        x = random(BFloat16, 8, 6)
        test_against_cpu(
            attention, q, kv, kv; bias=random(BFloat16, 9, 9), mask=trues(9), causal=true,
            q_positions=1:9, kv_lengths=7, dropout=0.25, seed=3,
        )
        test_against_cpu(TrueAttn.softmax, x; dims=2)
        test_against_cpu(TrueAttn.silu, x)
        test_against_cpu(TrueAttn.maxpool, x, (2, 2))
        test_against_cpu(TrueAttn.layernorm, x, x[:, 1], x[:, 2])
        test_against_cpu(TrueAttn.logitcrossentropy, x, collect(1:6))
        @test contains(refusal(() -> attention(CuArray(q), kv, kv)), "k is on device cpu")
    end

    @testset "Flux.logitcrossentropy" begin
        x, y = random(BFloat16, 32), random(BFloat16, 32)
        gradients = Flux.gradient(Flux.logitcrossentropy, CuArray(x), CuArray(y))
        exact = Flux.gradient(Flux.logitcrossentropy, wide(x), wide(y))
        @test all(map(is_rounded_once, gradients, exact))
    end

    @testset "the override leaves products to cuBLAS" begin
        A = CuArray(random(BFloat16, 64, 64))
        @test same_bits(with_override(() -> A * A), A * A)
    end

    @testset "NNlib, from a view, and in another task" begin
        x = CuArray(random(BFloat16, 64, 4))
        expected = TrueAttn.softmax(x)
        @test same_bits(with_override(() -> NNlib.softmax(x)), expected)
        @test same_bits(TrueAttn.relu(view(x, 2:2:64, :)), TrueAttn.relu(Array(x)[2:2:64, :]))
        @test same_bits(fetch(Threads.@spawn TrueAttn.softmax(x)), expected)
    end
end
