# The logic of the NNlib and Flux extensions.

@testset "NNlib's softmax in place, and its gradient from the output" begin
    x, dy = random(BFloat16, 3, 50), random(BFloat16, 3, 50)
    y = copy(x)
    @test TrueAttn.softmax_into!(TrueAttn.softmax, y, y, 2) === y
    @test is_rounded_once(y, reference_softmax(wide(x); dims=2))
    expected = wide(y) .* (wide(dy) .- sum(wide(dy) .* wide(y); dims=2))
    @test is_rounded_once(TrueAttn.softmax_gradient(TrueAttn.softmax, 2, dy, (; y)), expected)
end

@testset "Flux.logitcrossentropy of two random vectors, to one rounding" begin
    for _ in 1:50
        x, y = random(BFloat16, 32), random(BFloat16, 32)
        loss, pullback = vjp(TrueAttn.logitcrossentropy, x, y)
        @test TrueAttn.flux_logitcrossentropy(x, y; dims=1, agg=:mean) === loss
        (; logits, targets) = pullback(1)
        @test is_rounded_once(logits, sum(wide(y)) * reference_softmax(wide(x)) - wide(y))
        @test is_rounded_once(targets, -reference_logsoftmax(wide(x)))
    end
end

@testset "Flux.logitcrossentropy with agg=$agg" for agg in (sum, identity, maximum)
    x, y = random(4, 3, 2), random(4, 3, 2)
    for dims in (2, (1, 3), :)
        expected = agg(reference_losses(x, y; dims))
        @test is_close(TrueAttn.flux_logitcrossentropy(x, y; dims, agg), expected)
    end
end

@testset "the multi-head layer" begin
    weights = (random(6, 4), random(6, 5), random(8, 5), random(3, 8))
    q_proj, k_proj, v_proj, out_proj = map(weights) do weight
        return x -> stack(weight * slice for slice in eachslice(x; dims=3))
    end
    layer(heads) = TrueAttn.MultiHeadAttention(heads, q_proj, k_proj, v_proj, identity, out_proj)
    q, kv, bias, mask = random(4, 3, 2), random(5, 7, 2), random(7, 3, 2), rand(RNG, Bool, 7, 3)
    heads, _ = reference_attention(
        reshape(q_proj(q), 3, 2, 3, 2), reshape(k_proj(kv), 3, 2, 7, 2),
        reshape(v_proj(kv), 4, 2, 7, 2), Dict{Symbol,Any}(:bias => bias, :mask => mask),
    )
    y, attention_weights = layer(2)(q, kv, kv, bias; mask)
    @test is_close(y, out_proj(reshape(heads, 8, 3, 2))) && isnothing(attention_weights)
    @test layer(2)(q, kv; bias, mask) == (y, nothing)
    @test contains(refusal(() -> layer(4)(q, kv)), "nheads is 4")
    @test TrueAttn.draw_seed(Xoshiro(1), q) isa Array{UInt64,0}
end

@testset "group and instance normalisation" begin
    x, weight, bias = random(BFloat16, 50, 6, 2), random(BFloat16, 6), random(Float32, 6)
    normalized = reshape(reference_norm(reshape(wide(x), 150, 4); dims=1), size(x))
    @test is_rounded_once(TrueAttn.groupnorm(x, 2, nothing, nothing; eps=1e-5), normalized)
    expected = normalized .* wide(weight)' .+ bias'
    @test is_rounded_once(TrueAttn.groupnorm(x, 2, weight, bias; eps=1e-5), expected)

    running_mean, running_variance = zeros(Float32, 6), all_ones(6)
    TrueAttn.track_instances!(running_mean, running_variance, x; momentum=0.25)
    squares = vec(sum(abs2, wide(x) .- average(wide(x); dims=1); dims=(1, 3)))
    @test is_close(running_mean, 0.25vec(average(wide(x); dims=(1, 3))))
    @test is_rounded_once(running_variance, 0.75 .+ 0.25squares / (2 * 49))
end

@testset "flags are missing on a CPU with AVX512-BF16, until they are given" begin
    julia = `$(Base.julia_cmd()) --project=$(pkgdir(TrueAttn)) --compiled-modules=existing -O2`
    code = "using TrueAttn; foreach(println, TrueAttn.missing_flags())"
    flags = readlines(`$julia -C native -e $code`)
    has_feature = contains(read("/proc/cpuinfo", String), "avx512_bf16")
    @test !isempty(flags) == (has_feature && Base.libllvm_version < v"19")
    @test isempty(flags) || isempty(readlines(`$julia $flags -e $code`))
end
