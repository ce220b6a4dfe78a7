# Flux's own layers under `override_nnlib`, against the same in Float64.

using BFloat16s: BFloat16s
using Flux: Flux

converted(f, model) = Flux.fmap(x -> x isa Array{<:AbstractFloat} ? f(x) : x, model)

"`model` in BFloat16, with its biases and scales moved off their initial values."
function in_bfloat16(model)
    moved(x) = ndims(x) == 1 ? x + rand(RNG, length(x)) / 2 : x
    return converted(x -> narrow(BFloat16, moved(x)), model)
end

"The result of `model`, and the gradients of its parameters and its input."
function results(model, x, dy)
    y, pullback = Flux.Zygote.pullback((model, x) -> model(x), model, x)
    d_model, d_x = pullback(eltype(y).(dy))
    paths = first.(Flux.trainables(model; path=true))
    gradients = [Flux.Functors.getkeypath(d_model, path) for path in paths]
    return Any[y, gradients..., (eltype(x) <: AbstractFloat ? (d_x,) : ())...]
end

function test_model(is_right, layer, x)
    model = in_bfloat16(layer)
    reference = converted(wide, model)
    exact_x = x isa AbstractArray{BFloat16} ? wide(x) : x
    @test is_right(model(x), reference(exact_x))
    dy = random(BFloat16, size(model(x))...)
    for (actual, expected) in zip(results(model, x, dy), results(reference, exact_x, dy))
        @test eltype(actual) === BFloat16 && is_right(actual, expected)
    end
    return model, reference
end

init(dims...) = Flux.glorot_uniform(RNG, dims...)

with_override() do
    @testset "$layer" for (layer, x_size) in Any[
        (Flux.Dense(400 => 300; init), (400, 10, 50)),
        (Flux.Dense(400 => 300; init, bias=false), (400,)),
        (Flux.Conv((3, 3), 32 => 4; init, bias=false), (12, 12, 32, 4)),
        (Flux.LayerNorm(600), (600, 300)),
        (Flux.LayerNorm((20, 30); affine=false, eps=0.5), (20, 30, 2)),
        (Flux.Chain(Flux.normalise), (3, 600)),
        (Flux.BatchNorm(3), (20, 20, 3, 2)),
        (Flux.BatchNorm(3; affine=false, track_stats=false), (3, 600)),
        (Flux.GroupNorm(6, 2), (20, 20, 6, 2)),
        (Flux.InstanceNorm(3), (600, 3, 2)),
        (Flux.InstanceNorm(3; affine=true, track_stats=true), (600, 3, 2)),
    ]
        x = random(BFloat16, x_size...)
        model, reference = test_model(is_rounded_once, layer, x)
        hasproperty(layer, :μ) && layer.track_stats || continue
        @test is_rounded_once(model.μ, reference.μ) && is_rounded_once(model.σ², reference.σ²)
        test_model(is_rounded_once, Flux.testmode!(layer), x)
    end

    # These round once more, before their bias or activation.
    @testset "$layer" for (layer, x_size) in Any[
        (Flux.Dense(400 => 300, tanh; init), (400, 500)),
        (Flux.Conv((3,), 64 => 4, Flux.swish; init, pad=Flux.SamePad(), groups=2), (200, 64, 4)),
        (Flux.ConvTranspose((3, 3), 32 => 4; init, stride=2), (12, 12, 32, 4)),
        (Flux.DepthwiseConv((3, 3, 3), 2 => 4; init), (8, 8, 8, 2, 4)),
        (Flux.CrossCor((3, 3), 32 => 4; init), (12, 12, 32, 4)),
        (Flux.LayerNorm(600, tanh), (600, 300)),
        (Flux.BatchNorm(3, Flux.relu), (3, 600)),
    ]
        test_model(is_close, layer, random(BFloat16, x_size...))
    end

    @testset "$Layer over 400 steps" for Layer in (Flux.RNN, Flux.LSTM, Flux.GRU, Flux.GRUv3)
        layer = Layer(5 => 4; init_kernel=init, init_recurrent_kernel=init)
        test_model(is_rounded_once, layer, random(BFloat16, 5, 400, 2))
    end

    @testset "recurrences with a state, and with other inputs" begin
        options = (; init_kernel=init, init_recurrent_kernel=init)
        layer = Flux.LSTM(5 => 4; bias=false, options...)
        test_model(is_rounded_once, layer, Flux.onehotbatch(rand(RNG, 1:5, 50, 2), 1:5))
        model = in_bfloat16(Flux.LSTM(5 => 4; return_state=true, options...))
        x, h = random(BFloat16, 5, 50, 2), random(BFloat16, 4, 2)
        last_cell(model, x, h) = model(x, (h, h))[2][2]
        arguments = (model, x, h)
        @test is_rounded_once(last_cell(arguments...), last_cell(converted(wide, arguments)...))
        d_h(model, x, h) = Flux.gradient(first -> sum(model(x, (first, h))[1]), h)[1]
        @test is_rounded_once(d_h(arguments...), d_h(converted(wide, arguments)...))
        @test last_cell(model, Float32.(x), h) isa Matrix{Float32}
    end

    @testset "an embedding that is read often" begin
        test_model(is_rounded_once, Flux.Embedding(3 => 4; init), rand(RNG, 1:3, 100, 20))
    end

    @testset "Float32 parameters of a norm keep their type, and the input its own" begin
        x = random(BFloat16, 5, 4, 2)
        for layer in (Flux.LayerNorm(5), Flux.BatchNorm(4), Flux.GroupNorm(4, 2))
            y, d_first, d_second, d_x = results(layer, x, x)
            @test eltype.((y, d_first, d_second, d_x)) == (BFloat16, Float32, Float32, BFloat16)
            @test_throws DimensionMismatch layer(x[1:3, 1:2, :])
        end
        @test_throws DimensionMismatch in_bfloat16(Flux.Dense(3 => 2))(x)
    end
end

@testset "until asked, a $(nameof(typeof(layer))) is Flux's own" for layer in (
    Flux.Dense(6 => 4, tanh; init), Flux.LayerNorm(6), Flux.BatchNorm(6), Flux.GRU(6 => 4)
)
    model, x = in_bfloat16(layer), random(BFloat16, 6, 5)
    own = layer isa Flux.GRU ?
          first(invoke(Flux.scan, NTuple{3,Any}, model.cell, x, Flux.initialstates(model))) :
          invoke(model, Tuple{AbstractMatrix}, x)
    @test same_bits(model(x), own)
    dy = random(BFloat16, size(own)...)
    exact = results(converted(wide, model), wide(x), dy)
    @test all(map((a, e) -> is_close(a, e; units=16), results(model, x, dy), exact))
end

@testset "a CNN learns to tell two orientations of stripes apart" begin
    labels = rand(RNG, 1:2, 64)
    stripes = [isodd((i, j)[label]) for i in 1:12, j in 1:12, _ in 1:1, label in labels]
    x, y = narrow(BFloat16, stripes + random(size(stripes)...)), Flux.onehotbatch(labels, 1:2)
    layers = Flux.Chain(
        Flux.Conv((3, 3), 1 => 4; init), Flux.BatchNorm(4, Flux.relu), Flux.MaxPool((2, 2)),
        Flux.flatten, Flux.Dropout(0.1; rng=RNG), Flux.Dense(100 => 2; init),
    )
    model = converted(x -> narrow(BFloat16, x), layers)
    loss(model) = Flux.logitcrossentropy(model(x), y)
    optimiser = Flux.setup(Flux.Descent(0.1f0), model)
    with_override() do
        @test loss(model) > 0.5
        foreach(_ -> Flux.update!(optimiser, model, Flux.gradient(loss, model)[1]), 1:60)
        @test loss(model) isa BFloat16 && loss(model) < 0.1
    end
end

@testset "no override is ambiguous with a method of Flux's packages" begin
    ambiguities = detect_ambiguities(TrueAttn, Base.get_extension(TrueAttn, :TrueAttnFluxExt))
    is_override(method) = contains(string(method.file), r"/(overrides|TrueAttnFluxExt)/")
    @test isempty(filter(pair -> any(is_override, pair), ambiguities))
end

@testset "wrapped arrays and empty batches" begin
    x, norm = narrow(BFloat16, random(2, 1024, 2) .+ 3), Flux.LayerNorm(1024)
    with_override() do
        for wrapped in (Flux.batched_transpose(x), reshape(x[:, :, 1]', 1024, 1, 2))
            @test same_bits(norm(wrapped), norm(Array(wrapped)))
        end
        permuted = PermutedDimsArray(x, (2, 1, 3))
        for f in (Flux.GlobalMeanPool(), Flux.softmax)
            @test same_bits(f(permuted), f(Array(permuted)))
            gradients = (Flux.gradient(x -> f(x)[1], y)[1] for y in (permuted, Array(permuted)))
            @test same_bits(gradients...)
        end
        @test same_bits(Flux.softmax(x[:, :, 1]'), Flux.softmax(copy(x[:, :, 1]')))
        wide_norm = Flux.f64(Flux.GroupNorm(2, 2))
        @test Flux.gradient(x -> wide_norm(x)[1], Array(permuted))[1] isa Array{BFloat16}

        weight, nothing_in = random(BFloat16, 3, 2, 4), random(BFloat16, 8, 2, 0)
        @test iszero(wide(Flux.gradient(w -> sum(Flux.conv(nothing_in, w)), weight)[1]))
    end
end
