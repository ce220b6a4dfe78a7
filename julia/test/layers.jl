@testset "softmax" begin
    x = random(5, 3, 4)
    test_layer(TrueAttn.softmax, reference_softmax, (x,); types=NARROW)
    for dims in (2, (1, 3), :, 4)
        test_layer(TrueAttn.logsoftmax, x -> reference_logsoftmax(x; dims), (x,); dims)
    end
    @test TrueAttn.softmax([Inf, 0, Inf]) == [0.5, 0, 0.5]
    @test sum(wide(TrueAttn.softmax(random(BFloat16, 1024)))) ≈ 1 atol = roundoff(BFloat16)
    @test size(TrueAttn.softmax(zeros(3, 0))) == (3, 0)
    @test contains(refusal(() -> TrueAttn.softmax(x; dims=0)), "dims is 0")
end

@testset "activations" begin
    normal_cdf(x) = @ccall(erfc((-x / √2)::Float64)::Float64) / 2
    formulas = [
        TrueAttn.relu => x -> max(x, 0),
        TrueAttn.sigmoid => x -> 1 / (1 + exp(-x)),
        TrueAttn.tanh => tanh,
        TrueAttn.elu => x -> x > 0 ? x : expm1(x),
        TrueAttn.silu => x -> x / (1 + exp(-x)),
        TrueAttn.gelu_erf => x -> x * normal_cdf(x),
        TrueAttn.gelu_tanh => x -> x / 2 * (1 + tanh(√(2 / π) * (x + 0.044715x^3))),
    ]
    x = 2random(40)
    @testset "$f" for (f, formula) in formulas
        test_layer(f, x -> formula.(x), (x,); types=f === TrueAttn.silu ? NARROW : ())
    end
    test_layer(TrueAttn.elu, x -> @.(ifelse(x > 0, x, 0.3expm1(x))), (x,); alpha=0.3)
    @test contains(refusal(() -> TrueAttn.relu.(x)), "relu(::Float64) matches no method")
    @test contains(refusal(() -> vjp(sin, x)), "f is sin")
end

@testset "pooling" begin
    line, image, volume = random(7, 2, 2), random(7, 6, 2, 2), random(4, 5, 6, 1, 2)
    pooled(reduce, shapes...; options...) = x -> reference_pool(reduce, x, shapes...; options...)
    test_layer(TrueAttn.maxpool, pooled(maximum, (3, 2), (2, 3)), (image,), (2, 3); types=NARROW)
    test_layer(TrueAttn.maxpool, pooled(maximum, (4,), (2,)), (line,), (2,); ceil_mode=true)
    test_layer(
        TrueAttn.maxpool, pooled(maximum, (4, 3), (3, 2); before=(1, 0), stride=2, dilation=(1, 2)),
        (image,), (3, 2); pad=(1, 1, 0, 1), stride=2, dilation=(1, 2),
    )
    test_layer(
        TrueAttn.meanpool, pooled(xs -> sum(xs) / 6, (4, 3, 2), (1, 2, 3); before=(0, 1, 1)),
        (volume,), (1, 2, 3); pad=(0, 1, 1),
    )
    test_layer(
        TrueAttn.meanpool, pooled(average, (3,), (3,); before=1), (line,), (3,);
        pad=1, count_include_pad=false,
    )

    gradient(x, window) = wide(vjp(TrueAttn.maxpool, x, window)[2](TrueAttn.maxpool(x, window)).x)
    @test gradient(narrow(BFloat16, [1, 1.0625]), (2,)) == [0, 1.0625]
    @test gradient([0.0 2; 2 2], (2, 2)) == [0 0; 2 0]

    @test contains(refusal(() -> TrueAttn.maxpool(line, 2)), "window is 2")
    @test contains(refusal(() -> TrueAttn.maxpool(line, (2,); stride=0)), "stride is 0")
    @test contains(refusal(() -> TrueAttn.maxpool(image, (2, 2); pad=(1, 1, 1))), "pad is (1, 1,")
    @test contains(refusal(() -> TrueAttn.maxpool(random(4), (2, 2))), "x has size (4,)")
end

@testset "layer and RMS normalisation" begin
    x = random(5, 3, 4)
    affine(x, weight, bias) = reference_norm(x; dims=1:ndims(weight)) .* weight .+ bias
    test_layer(TrueAttn.layernorm, affine, (x, random(5), random(5)); types=NARROW)
    test_layer(TrueAttn.layernorm, affine, (x, random(5, 3), random(5, 3)))
    test_layer(TrueAttn.layernorm, x -> reference_norm(x; dims=3, eps=0.1), (x,); dims=3, eps=0.1)
    rms(x, weight) = reference_norm(x; dims=1, centered=false) .* weight
    test_layer(TrueAttn.rmsnorm, rms, (x, random(5)))

    y, pullback = vjp(TrueAttn.layernorm, narrow(BFloat16, x), ones(Float32, 5))
    @test y isa Array{BFloat16} && pullback(y).weight isa Vector{Float32}
    @test isnothing(pullback(y).bias)
    @test contains(refusal(() -> TrueAttn.layernorm(x, random(3, 5))), "weight has shape (3, 5)")
end

@testset "batch normalisation" begin
    x, dims = random(5, 3, 4), (1, 3)
    affine(x, weight, bias) = reference_norm(x; dims) .* weight' .+ bias'
    test_layer(TrueAttn.batchnorm, affine, (x, random(3), random(3)); types=(BFloat16,))

    running_mean, running_variance = zeros(3), ones(3)
    TrueAttn.batchnorm(x; running_mean, running_variance, momentum=0.25)
    @test running_mean ≈ 0.25vec(average(x; dims))
    @test running_variance ≈ 0.75 .+ 0.25vec(sum(abs2, x .- average(x; dims); dims)) / 19
    test_layer(
        TrueAttn.batchnorm, x -> (x .- running_mean') ./ sqrt.(running_variance' .+ 1e-5), (x,);
        running_mean, running_variance, training=false,
    )
    lost_update() = TrueAttn.batchnorm(x; running_mean=view(zeros(3), [1, 2, 3]), running_variance)
    @test contains(refusal(lost_update), "updated in place")
end

@testset "linear" begin
    x, weight, bias = random(7, 3, 5), random(4, 7), random(4)
    affine(x, weight, bias) = reshape(weight * reshape(x, 7, :) .+ bias, 4, 3, 5)
    test_layer(TrueAttn.linear, affine, (x, weight, bias); types=(BFloat16,))

    x, weight = random(BFloat16, 48, 20), random(BFloat16, 19, 48)
    y = TrueAttn.linear(x, weight)
    @test is_rounded_once(y, wide(weight) * wide(x))
    @test same_bits(TrueAttn.linear(x[:, 7], weight), y[:, 7])
    @test same_bits(TrueAttn.linear(transpose(permutedims(x)), permutedims(weight)'), y)
    @test contains(refusal(() -> TrueAttn.linear(x, x)), "weight has size (48, 20)")
end
