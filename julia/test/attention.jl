@testset "the contract, in Float64" begin
    D, E, H, G, T, S, B = 5, 3, 4, 2, 6, 7, 2
    q, k, v = random(D, H, T, B), random(D, G, S, B), random(E, G, S, B)
    cases = NamedTuple[
        (;),
        (; bias=random(S, T), mask=rand(RNG, S, 1, H, B) .< 0.7, scale=-0.4, softcap=1.5),
        (; causal=true, q_offset=S - T, sinks=random(H), alibi_slopes=rand(RNG, H, B)),
        (; window=(2, nothing), q_offset=Int32[0, 3], q_lengths=[6, 2], kv_lengths=5),
        (; window=(0, 1), q_positions=T+1:-1:2, bias=random(S, 1, H, B)),
        (; q_segment_ids=rand(RNG, 1:2, T, B), kv_segment_ids=rand(RNG, 0x01:0x02, S)),
        (; dropout=0.4, seed=0xfedcba9876543210, dropout_origin=(1, 2, 3, 4)),
    ]
    @testset "$(keys(options))" for options in cases
        arguments = Dict{Symbol,Any}(pairs((; q, k, v, options...)))
        reference(all) = reference_attention(all[:q], all[:k], all[:v], all)
        expected_out, expected_lse = reference(arguments)
        (out, lse), pullback = vjp(attention, q, k, v; return_lse=true, options...)
        @test is_close(out, expected_out) && is_close(lse, expected_lse)

        d_out, d_lse = random(size(out)...), random(size(lse)...)
        for (name, gradient) in pairs(pullback((d_out, d_lse)))
            @test isnothing(gradient) == !haskey(arguments, name)
            isnothing(gradient) && continue
            @test is_gradient(gradient, arguments[name]) do moved
                out, lse = reference(merge(arguments, Dict(name => moved)))
                return sum(d_out .* out) + sum(filter(isfinite, d_lse .* lse))
            end
        end
    end
end

@testset "$T with a Float32 bias" for T in NARROW
    q, k, v, d_out = (random(T, 16, 2, 40, 2) for _ in 1:4)
    bias = random(Float32, 40, 40)
    out, pullback = vjp(attention, q, k, v; bias, causal=true)
    exact, exact_pullback = vjp(attention, wide(q), wide(k), wide(v); bias=wide(bias), causal=true)
    @test out isa Array{T,4} && is_close(out, exact)
    @test same_bits(out, @inferred attention(q, k, v; bias, causal=true))
    gradients, expected = pullback(d_out), exact_pullback(wide(d_out))
    @test gradients.k isa Array{T,4} && gradients.bias isa Matrix{Float32}
    for name in (:q, :k, :v, :bias)
        @test is_close(narrow(T, wide(gradients[name])), expected[name])
    end
end

@testset "packed sequences and pages" begin
    q, k, v, d_out = (random(4, 2, 6, 3) for _ in 1:4)
    q_lengths, kv_lengths = [2, 0, 6], [5, 3, 6]
    packed(x, lengths) = cat((x[:, :, 1:n, b] for (b, n) in enumerate(lengths))...; dims=3)
    q_starts, kv_starts = [0; cumsum(q_lengths)], [0; cumsum(kv_lengths)]
    options = (; causal=true, dropout=0.3, seed=5, bias=random(6, 6), row_invariant=true)
    q_offset = kv_lengths - q_lengths
    padded, padded_pullback = vjp(attention, q, k, v; q_lengths, kv_lengths, q_offset, options...)
    expected = padded_pullback(d_out)

    tokens = (packed(q, q_lengths), packed(k, kv_lengths), packed(v, kv_lengths))
    out, pullback = vjp(packed_attention, tokens..., q_starts, kv_starts; options...)
    gradients = pullback(packed(d_out, q_lengths))
    @test same_bits(out, packed(padded, q_lengths))
    @test same_bits(out, packed_attention(tokens..., q_starts, kv_starts; options...))
    moved(dropout_origin) =
        packed_attention(tokens..., q_starts, kv_starts; dropout_origin, options...)
    @test same_bits(moved([0 0 1; 0 0 2; 0 0 3; 0 0 4])[:, :, 3:8], moved((1, 2, 3, 4))[:, :, 3:8])
    @test keys(gradients)[1:5] == (:q, :k, :v, :q_starts, :kv_starts)
    @test is_close(gradients.k, packed(expected.k, kv_lengths))
    @test is_close(gradients.bias, expected.bias)

    pages = map(x -> reverse(reshape(x, 4, 2, 2, 9); dims=4), (k, v))
    paging = (; page_table=reshape(9:-1:1, 3, 3), kv_lengths)
    arguments = (tokens[1], pages..., q_starts, nothing)
    paged, pullback = vjp(packed_attention, arguments...; paging..., options...)
    gradients = pullback(packed(d_out, q_lengths))
    @test same_bits(paged, out) && is_close(gradients.q, packed(expected.q, q_lengths))
    @test_throws "paged keys" Float32.(gradients.k)
    @test_throws "page_table holds" attention(q, pages...; page_table=zeros(Int, 3, 3))
    @test_throws "q_starts" packed_attention(tokens..., reverse(q_starts), kv_starts)
end

@testset "batch dimensions" begin
    for (batch, kv_batch) in [() => (), (2, 3) => (1, 3), (2, 3) => (2,)]
        q, kv = random(4, 2, 3, batch...), random(4, 1, 5, kv_batch...)
        out, pullback = vjp(attention, q, kv, kv; dropout=0.3, seed=5)
        options = Dict{Symbol,Any}(:dropout => 0.3, :seed => 5)
        @test is_close(out, reference_attention(q, kv, kv, options)[1])
        loss(v) = sum(q .* reference_attention(q, kv, v, options)[1])
        @test is_gradient(loss, pullback(q).v, kv)
    end
end

@testset "empty lengths" begin
    some, none = random(4, 2, 3, 2), zeros(4, 2, 0, 2)
    out, pullback = vjp(attention, some, none, none)
    @test out == zero(some) && pullback(some).q == zero(some)
    out, pullback = vjp(attention, none, some, some)
    @test size(out) == size(none) && pullback(none).k == zero(some)
end

@testset "views of one projection" begin
    qkv = random(24, 5, 2)
    q, k, v = (reshape(view(qkv, rows, :, :), 4, 2, 5, 2) for rows in (1:8, 9:16, 17:24))
    @test TrueAttn.is_strided(k)
    @test is_close(attention(q, k, v), attention(Array(q), Array(k), Array(v)))
end

@testset "seeds" begin
    x = random(4, 2, 9, 2)
    dropped(; options...) = attention(x, x, x; dropout=0.5, options...)
    @test dropped(seed=7, dropout_origin=(0, 1, 2, 3)) == dropped(seed=fill(7), dropout_origin=0:3)
    @test dropped() != dropped()
    Random.seed!(3)
    first_draw = dropped()
    Random.seed!(3)
    @test dropped() == first_draw
end

@testset "the same bits on any number of threads, and from many tasks" begin
    x, bias = random(Float32, 16, 2, 300, 2), random(Float32, 300, 300)
    function step()
        out, pullback = vjp(attention, x, x, x; bias, causal=true)
        return (out, pullback(x))
    end
    results = map((1, 3, 0)) do threads
        TrueAttn.set_num_threads(threads)
        return step()
    end
    @test allequal(results)
    @test all(==(results[1]), fetch.([Threads.@spawn(step()) for _ in 1:4]))
    @test contains(refusal(() -> TrueAttn.set_num_threads(-1)), "n is -1")
end

@testset "bad arguments" begin
    x, short = random(4, 2, 3, 2), random(4, 2, 2, 2)
    message(; q=x, k=x, v=x, options...) = refusal(() -> attention(q, k, v; options...))
    @test contains(message(k=random(5, 2, 3, 2)), "k has shape (5, 2, 3, 2); expected (D, G, S, B)")
    @test contains(message(q=random(4, 2), dropout=0.5), "q has shape (4, 2)")
    @test contains(message(v=Float32.(x)), "v has type float32")
    @test contains(message(q=ones(Int, 4, 2, 3, 2)), "q has element type Int64")
    @test contains(message(bias=ones(ComplexF32, 3)), "bias has element type ComplexF32")
    @test contains(message(mask=ones(3, 3)), "mask has type float64")
    @test contains(message(q=short, causal=true), "q_offset is missing")
    @test contains(message(q_offset=big(2)^70), "q_offset is 1180591620717411303424")
    @test contains(message(window=3), "window is 3")
    @test contains(message(dropout=1.5), "dropout is 1.5")
    @test contains(message(dropout=0.5, seed=-1), "seed is -1")
    @test contains(message(dropout=0.5, dropout_origin=(1, 2)), "dropout_origin is (1, 2)")
    @test contains(refusal(() -> vjp(attention, x, x, x)[2](short)), "d_out has shape (4, 2, 2, 2)")
    @test_throws "is_causal" attention(x, x, x; is_causal=true)
end
