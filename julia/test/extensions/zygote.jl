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

@testset "slopes and a scale in an array train, and a number does not" begin
    x = random(4, 2, 3)
    function loss(x, base, temperature)
        options = (; alibi_slopes=base .^ -(1:2), scale=inv(sqrt(temperature * size(x, 1))))
        return sum(attention(x, x, x; options...)) + sum(attention(x, x, x; options...))
    end
    d_x, d_base, d_temperature = Zygote.gradient(loss, x, 2.0, 1.5)
    @test is_gradient(x -> loss(x, 2.0, 1.5), d_x, x)
    @test is_gradient(base -> loss(x, base[1], 1.5), [d_base], [2.0])
    @test_throws "no derivative" Float64(d_temperature)

    tempered(t) =
        sum(abs2, attention(x, x, x; scale=exp.(t))) + sum(abs2, attention_weights(x, x; scale=t))
    @test is_gradient(tempered, Zygote.gradient(tempered, [0.2])[1], [0.2])
end

struct RelativeBias
    table::Matrix{Float64}
    heads::Int
end

(layer::RelativeBias)(s, b, h, i, j) = s + layer.table[abs(i - j)+1, h]

@testset "what a score function captures" begin
    x, table, gain = random(4, 2, 3), random(3, 2), random(1)
    function loss(layer, gain)
        positive, reach = exp.(gain), size(x, 3) - 2
        score_mod(s, b, h, i, j) = layer(s * positive[1], b, h, i, j)
        mask_mod = block_mask((b, h, i, j) -> j <= i + reach, nothing, nothing, 3, 3)
        return sum(attention(x, x, x; score_mod, mask_mod) + attention(x, x, x; score_mod=layer))
    end
    d_layer, d_gain = Zygote.gradient(loss, RelativeBias(table, 2), gain)
    @test is_gradient(table -> loss(RelativeBias(table, 2), gain), d_layer.table, table)
    @test is_gradient(gain -> loss(RelativeBias(table, 2), gain), d_gain, gain)

    cooled(x, t) = sum(attention(x, x, x; score_mod=(s, b, h, i, j) -> s / t))
    d_x, d_t = Zygote.gradient(cooled, x, 2.0)
    @test is_gradient(x -> cooled(x, 2.0), d_x, x)
    @test_throws "no derivative" Float64(d_t)
    @test_throws "assigned more than once" Zygote.gradient(table) do w
        length(w) > 1 && (w = 2w)
        return sum(attention(x, x, x; score_mod=(s, b, h, i, j) -> s + w[j]))
    end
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
