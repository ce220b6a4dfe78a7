# Forward mode, a trained scale, and the weights.

using TrueAttn: jvp

looked_up(table) = (s, b, h, p, j) -> tanh(s * table[mod1(p - j, 4), h])

"A call's keywords, in which `table` stands for a score function that captures it."
function keywords(all::NamedTuple)
    options = Base.structdiff(all, NamedTuple{(:q, :k, :v, :table)})
    return (; options..., score_mod=looked_up(all.table))
end

function moved(all::NamedTuple, direction::NamedTuple, step::Real)
    return merge(all, map((x, t) -> x + step * t, all[keys(direction)], direction))
end

slope(f, all, direction) = (f(moved(all, direction, 1e-6)) - f(moved(all, direction, -1e-6))) / 2e-6

inner(xs, ys) = sum(sum(x .* y) for (x, y) in zip(xs, ys))

# The queries fill more than one of the weights' chunks.
function everything(scale; T=70, S=75)
    floats = (;
        q=random(5, 4, T, 2), k=random(5, 2, S, 2), v=random(3, 2, S, 2), bias=random(S, T),
        sinks=random(4), alibi_slopes=random(4, 2) / 50, scale=[scale], table=random(4, 4),
    )
    others = (;
        mask=rand(RNG, S, T, 1, 2) .< 0.8, causal=true, q_offset=[5, 0], q_lengths=[T, T - 3],
        softcap=3.0, dropout=0.25, seed=7,
    )
    return merge(floats, others), map(x -> random(size(x)...), floats)
end

@testset "every array moves, at a scale of $scale" for scale in (0.4, 0.0)
    all, direction = everything(scale)
    results(all) = attention(all.q, all.k, all.v; return_lse=true, keywords(all)...)
    tangents = (; Base.structdiff(direction, (; table=0))..., score_mod=(; direction.table))
    y, t_y = jvp(attention, tangents, all.q, all.k, all.v; return_lse=true, keywords(all)...)
    @test y[1] ≈ results((; all..., scale))[1]
    for n in 1:2
        @test t_y[n] ≈ slope(all -> results(all)[n], all, direction) rtol = 1e-6
    end

    dy = map(x -> random(size(x)...), y)
    gradients = vjp(attention, all.q, all.k, all.v; return_lse=true, keywords(all)...)[2](dy)
    named = (; gradients..., gradients.score_mod.table)[keys(direction)]
    @test inner(named, direction) ≈ inner(dy, t_y)
end

@testset "a tangent in $T" for T in NARROW
    q, k, t_q = (random(T, 16, 2, 9) for _ in 1:3)
    scale, starts = narrow(T, [0.3]), [0, 4, 9]
    _, t_out = jvp(packed_attention, (; q=t_q, scale), q, k, k, starts, starts; scale)
    exact = map(wide, (; q=t_q, scale))
    _, expected = jvp(packed_attention, exact, wide.((q, k, k))..., starts, starts; exact.scale)
    @test t_out isa Array{T,3} && is_close(t_out, expected)
    @test vjp(attention, q, k, k; scale)[2](t_q).scale isa Vector{T}
end

@testset "tangents that are refused" begin
    x = random(4, 2, 3)
    message(tangents; options...) = refusal(() -> jvp(attention, tangents, x, x, x; options...))
    @test contains(message((; bias=ones(3, 3))), "tangent of bias, which is no float argument")
    @test contains(message((; q=ones(4, 2))), "tangent of q has size (4, 2)")
    @test contains(message((; scale=1.0); scale=0.5), "a scale that is a number")
    @test contains(message((; softcap=1.0); softcap=0.5), "softcap")
    @test contains(message((; q=x); scale=ones(2)), "scale has size (2,)")
    score_mod = let gain = 2.0
        (s, b, h, p, j) -> gain * s
    end
    @test contains(message((; score_mod=(; gain=1.0)); score_mod), "no derivative")
    @test contains(message((; score_mod=(; other=1.0)); score_mod), "expected the fields (:gain,)")
    @test contains(refusal(() -> jvp(TrueAttn.relu, (; x), x)), "only attention")
end

"The weights as the output for identity values."
function identity_weights(q, k; S=size(k, 3), options...)
    v = repeat(reshape(Float64.((1:S) .== (1:S)'), S, 1, S), 1, size(k, 2), 1)
    return permutedims(attention(q, k, v; options...), (1, 3, 2, 4))
end

@testset "the weights, with sum_queries=$sum_queries" for sum_queries in (false, true)
    all, direction = everything(0.4)
    function expected(all)
        each = identity_weights(all.q, all.k; keywords(all)...)
        return sum_queries ? dropdims(sum(each; dims=2); dims=2) : each
    end
    weights, pullback = vjp(attention_weights, all.q, all.k; sum_queries, keywords(all)...)
    @test is_close(weights, expected(all))
    dy = random(size(weights)...)
    gradients = pullback(dy)
    named = (; gradients..., gradients.score_mod.table)
    for name in setdiff(keys(direction), [:v])
        @test is_gradient(x -> sum(dy .* expected(merge(all, [name => x]))), named[name], all[name])
    end
end

@testset "the weights of BFloat16 pages" begin
    q, pool = random(BFloat16, 4, 2, 66, 1), random(BFloat16, 4, 1, 33, 3)
    options = (; causal=true, kv_lengths=66, q_positions=66:-1:1)
    weights, pullback = vjp(attention_weights, q, pool; page_table=[3, 1, 0], options...)
    k = reshape(wide(pool)[:, :, :, [3, 1, 2]], 4, 1, 99)
    @test weights isa Array{Float32,4}
    @test is_close(weights, identity_weights(wide(q), k; options...))
    @test pullback(weights).q isa Array{BFloat16,4}
    @test eltype(pullback(weights).k) === TrueAttn.NoDerivative
    @test size(attention_weights(ones(4, 2, 0), ones(4, 1, 3))) == (3, 0, 2)
    @test contains(refusal(() -> attention_weights(ones(4, 2, 1), ones(3, 1, 3))), "k has")
end

@testset "a layer's weights are those that it used" begin
    layer, x = TrueAttn.MultiHeadAttention(1, ntuple(Returns(identity), 5)...), random(4, 9)
    y, weights = layer(x; dropout=0.5, return_weights=true)
    @test any(iszero, weights) && y ≈ x * weights[:, :, 1]
    @test isnothing(layer(x)[2])
end
