using BFloat16s: BFloat16s
using Flux: Flux

@testset "logitcrossentropy takes the fused kernel" begin
    x, y = random(BFloat16, 32), random(BFloat16, 32)
    loss, gradients = Flux.withgradient(Flux.logitcrossentropy, x, y)
    exact = Flux.gradient(Flux.logitcrossentropy, wide(x), wide(y))
    @test loss === Flux.logitcrossentropy(x, y) === TrueAttn.logitcrossentropy(x, y)
    @test gradients isa NTuple{2,Vector{BFloat16}}
    @test all(map(is_rounded_once, gradients, exact))
    @test Flux.logitcrossentropy(x, reshape(y, 32, 1)) === loss
    @test Flux.logitcrossentropy(x, Flux.onehot(3, 1:32)) === TrueAttn.logitcrossentropy(x, 3)
    @test_throws DimensionMismatch Flux.logitcrossentropy(x, y[1:5])
end

@testset "logitcrossentropy with Flux's other arguments" begin
    x, hot = random(BFloat16, 6, 4, 2), Flux.onehotbatch(rand(RNG, 1:6, 4, 2), 1:6)
    for (y, options) in Any[
        (hot, (;)),
        (hot, (; dims=2, agg=sum)),
        (Flux.label_smoothing(hot, 0.25f0), (; agg=losses -> sum(losses[:, 2:3, :]))),
    ]
        loss(x) = Flux.logitcrossentropy(x, y; options...)
        @test wide(loss(x)) ≈ loss(wide(x)) rtol = roundoff(BFloat16)
        @test is_rounded_once(Flux.gradient(loss, x)[1], Flux.gradient(loss, wide(x))[1])
    end
end

@testset "calls whose types are unknown compile" begin
    for f in ((x, y) -> Flux.logitcrossentropy(x, y), (x, y) -> Flux.softmax(x))
        @test Base.infer_return_type(f, (Any, Any)) === Any
    end
end

"Stands for an array on a device that TrueAttn does not know."
struct ForeignVector <: DenseVector{BFloat16}
    values::Vector{BFloat16}
end
Base.size(x::ForeignVector) = size(x.values)
Base.getindex(x::ForeignVector, i::Int) = x.values[i]

@testset "logitcrossentropy leaves foreign arrays to Flux's formula" begin
    x, y = ForeignVector(random(BFloat16, 300)), random(BFloat16, 300)
    @test Flux.logitcrossentropy(x, y) === invoke(Flux.logitcrossentropy, NTuple{2,Any}, x, y)
end

@testset "the override leaves foreign arrays to their own sums" begin
    x = ForeignVector(all_ones(300))
    @test with_override(() -> (sum(x), x' * x)) === (sum(x), x' * x)
end

@testset "Flux's pooling layers follow the override" begin
    x = narrow(BFloat16, rand(RNG, 32, 32, 2, 1))
    mean_pool = Flux.GlobalMeanPool()
    @test is_rounded_once(with_override(() -> mean_pool(x)), mean_pool(wide(x)))
end

@testset "the layer computes what Flux's does" begin
    theirs = Flux.f64(Flux.MultiHeadAttention((4, 5, 6) => (8, 12) => 3; nheads=2, bias=true))
    ours = TrueAttn.MultiHeadAttention(theirs)
    inputs = (random(4, 3, 2), random(5, 7, 2), random(6, 7, 2), random(7, 3, 2))
    mask = trues(7, 3)
    mask[2:3:end] .= false
    for return_weights in (false, true)
        function loss(layer, inputs...; options...)
            y, weights = layer(inputs...; mask, options...)
            return sum(abs2, y) + (return_weights ? sum(abs2, weights) : 0)
        end
        actual = Flux.withgradient((x...) -> loss(x...; return_weights), ours, inputs...)
        expected = Flux.withgradient(loss, theirs, inputs...)
        @test actual.val ≈ expected.val
        @test Flux.destructure(actual.grad)[1] ≈ Flux.destructure(expected.grad)[1]
    end
end

@testset "the layer is a Flux layer" begin
    theirs, ours = Flux.MultiHeadAttention(8; nheads=2), TrueAttn.MultiHeadAttention(8; nheads=2)
    x = random(Float32, 8, 5, 2)
    Flux.loadmodel!(ours, Flux.state(theirs))
    @test ours(x; causal=true)[1] ≈ theirs(x; mask=Flux.make_causal_mask(x))[1]
    @test Flux.f16(ours)(Float16.(x))[1] isa Array{Float16,3}
    @test contains(repr(MIME"text/plain"(), ours), "256 parameters")

    loss(layer, bias) = sum(abs2, layer(x; bias)[1])
    bias = zeros(Float32, 5, 5)
    before, (d_layer, d_bias) = Flux.withgradient(loss, ours, bias)
    @test d_bias ≈ Flux.gradient(bias -> sum(abs2, theirs(x, x, x, bias)[1]), bias)[1]
    Flux.update!(Flux.setup(Flux.Descent(1e-3), ours), ours, d_layer)
    @test loss(ours, bias) < before
end

@testset "the layer drops weights in training only" begin
    layer, x = TrueAttn.MultiHeadAttention(8; nheads=2, dropout_prob=0.5), random(Float32, 8, 5, 2)
    loss(layer) = sum(layer(x)[1])
    function in_training(seed)
        Random.seed!(layer.attn_drop.rng, seed)
        return Flux.withgradient(loss, layer).val
    end
    evaluated = loss(layer)
    @test loss(layer) == evaluated
    @test allunique([evaluated, in_training(1), in_training(2)]) && in_training(1) == in_training(1)
    Flux.testmode!(layer)
    @test in_training(1) == evaluated
    Flux.trainmode!(layer)
    @test loss(layer) != evaluated
end

@testset "a scale that is a number cannot be trained" begin
    x, model = random(Float32, 4, 2, 3), (; scale=[0.5f0])
    (gradient,) = Flux.gradient(model -> sum(attention(x, x, x; scale=sum(model.scale))), model)
    @test_throws "no derivative" Flux.update!(Flux.setup(Flux.Adam(), model), model, gradient)
end
