using Zygote: Zygote

@testset "keyword arguments get their gradients" begin
    q, k, bias, sinks = random(4, 2, 3, 2), random(4, 1, 3, 2), random(3, 3), random(2)
    expected = vjp(attention, q, k, k; bias, sinks, causal=true)[2](ones(size(q)))
    gradients = Zygote.gradient(q, k, bias, sinks) do q, k, bias, sinks
        return sum(attention(q, k, k; bias, sinks, causal=true))
    end
    @test gradients == (expected.q, expected.k + expected.v, expected.bias, expected.sinks)

    (out, lse), pullback = vjp(attention, q, k, k; return_lse=true)
    @test Zygote.gradient(q -> attention(q, k, k; return_lse=true)[2][1], q)[1] ==
          pullback((nothing, reshape(1:length(lse) .== 1, size(lse)))).q
end

@testset "options without a derivative" begin
    x = random(4, 2, 3)
    function loss(x, base, temperature)
        options = (; alibi_slopes=base .^ -(1:2), scale=inv(sqrt(temperature * size(x, 1))))
        return sum(attention(x, x, x; options...)) + sum(attention(x, x, x; options...))
    end
    d_x, d_base, d_temperature = Zygote.gradient(loss, x, 2.0, 1.5)
    @test is_gradient(x -> loss(x, 2.0, 1.5), d_x, x)
    @test_throws "no derivative" Float64(d_base)
    @test_throws "no derivative" Float64(d_temperature)
end

@testset "second derivatives throw" begin
    slope(x) = sum(Zygote.gradient(x -> sum(TrueAttn.silu(x)), x)[1])
    @test_throws "no second derivative" Zygote.gradient(slope, random(3))
end

@testset "layers in a chain" begin
    x, weight, class_weights = random(8, 3), random(4), rand(RNG, 4)
    function loss(x, weight)
        h = TrueAttn.rmsnorm(TrueAttn.meanpool(TrueAttn.elu(x; alpha=0.5), (2,)), weight)
        return TrueAttn.logitcrossentropy(h, [1, 4, 2]; class_weights, label_smoothing=0.1)
    end
    d_x, d_weight = Zygote.gradient(loss, x, weight)
    @test is_gradient(x -> loss(x, weight), d_x, x)
    @test is_gradient(weight -> loss(x, weight), d_weight, weight)
end
