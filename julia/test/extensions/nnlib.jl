using BFloat16s: BFloat16s
using NNlib: NNlib
using Zygote: Zygote

backward(f, x, dy) = only(Zygote.pullback(f, x)[2](dy))

@testset "NNlib is left alone until asked" begin
    x, image = random(BFloat16, 1024), random(BFloat16, 4, 4, 1, 1)
    own = invoke(NNlib.softmax!, NTuple{2,AbstractArray}, similar(x), x)
    @test NNlib.softmax(x) == own
    @test backward(NNlib.logsoftmax, x, x) isa Vector{BFloat16}
    @test is_close(NNlib.meanpool(image, (2, 2)), NNlib.meanpool(wide(image), (2, 2)))
    @test backward(x -> NNlib.maxpool(x, (4, 4)), image, image[1:1, 1:1, :, :]) isa Array{BFloat16}
end

with_override() do
    @testset "$f along $dims" for f in (NNlib.softmax, NNlib.logsoftmax), dims in (1, 2)
        x, dy = random(BFloat16, 1024, 3), random(BFloat16, 1024, 3)
        along(x) = f(x; dims)
        @test along(x) isa Matrix{BFloat16} && is_rounded_once(along(x), along(wide(x)))
        @test is_rounded_once(backward(along, x, dy), backward(along, wide(x), wide(dy)))
    end

    @testset "softmax in place, of a view and with infinities" begin
        x = random(BFloat16, 64, 4)
        @test NNlib.softmax!(copy(x)) == TrueAttn.softmax(x)
        @test NNlib.softmax(view(x, 1:2:64, :)) == TrueAttn.softmax(x[1:2:64, :])
        @test NNlib.softmax(BFloat16[Inf, 1, Inf]) == [0.5, 0, 0.5]
    end

    @testset "softmax's gradient from its output" begin
        gradient = isdefined(NNlib, :∇softmax_data) ? NNlib.∇softmax_data : NNlib.∇softmax
        y, dy = NNlib.softmax(random(BFloat16, 1024)), random(BFloat16, 1024)
        @test is_rounded_once(gradient(dy, y), gradient(wide(dy), wide(y)))
    end

    @testset "pooling" begin
        x = narrow(BFloat16, reshape(Random.randperm(RNG, 288) .- 144, 9, 8, 2, 2) / 16)  # No ties.
        dilated = NNlib.PoolDims(x, (3, 2); padding=(1, 0, 0, 1), stride=(2, 1), dilation=(1, 2))
        for pool in Any[
            x -> NNlib.maxpool(x, (2, 3); pad=1, stride=2),
            x -> NNlib.maxpool(x, dilated),
            x -> NNlib.meanpool(x, (3, 2); pad=(2, 1)),
            x -> NNlib.meanpool(x, (3, 3); pad=1, stride=1, count_include_pad=false),
        ]
            y = pool(x)
            @test y isa Array{BFloat16} && is_rounded_once(y, pool(wide(x)))
            @test is_rounded_once(backward(pool, x, y), backward(pool, wide(x), wide(y)))
        end
        @test_throws DimensionMismatch NNlib.maxpool(x[2:end, :, :, :], dilated)

        near_tie = reshape(BFloat16[1, 1.0625], 2, 1, 1)
        gradient = backward(x -> NNlib.maxpool(x, (2,)), near_tie, ones(BFloat16, 1, 1, 1))
        @test vec(gradient) == [0, 1]
    end
end

@test isempty(detect_ambiguities(Base.get_extension(TrueAttn, :TrueAttnNNlibExt)))
