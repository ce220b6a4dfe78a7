# Score and mask functions in attention, against the plain formulas.

using TrueAttn: NoDerivative

dense(f, S, T, H, B) = [f(b, h, i, j) for j in 1:S, i in 1:T, h in 1:H, b in 1:B]

"Holds a function without its type, so that `attention` is compiled once for all of them."
struct Opaque
    f::Any
end

(opaque::Opaque)(arguments...) = opaque.f(arguments...)

function scored(x, @nospecialize(f))
    out, pullback = vjp(attention, x, x, x; score_mod=Opaque(f))
    gradients = pullback(x).score_mod
    return out, isnothing(gradients) ? nothing : gradients.f
end

reference_scored(x, @nospecialize(f)) =
    reference_attention(x, x, x, Dict{Symbol,Any}(:score_mod => f))[1]

"Whether `gradient` is that of `scored(x, make(array))`."
function is_captured_gradient(@nospecialize(make), x, gradient, array)
    return is_gradient(moved -> sum(x .* reference_scored(x, make(moved))), gradient, array)
end

@testset "with the other options" begin
    D, H, T, S, B = 4, 4, 6, 7, 2
    q, k, v = random(D, H, T, B), random(D, 2, S, B), random(D, 2, S, B)
    buckets, documents = rand(RNG, 0x01:0x05, 2S), rand(RNG, 1:2, S, B)
    make(table, gate) = (s, b, h, i, j) -> s * gate[b] + table[buckets[j-i+S], h] * tanh(s)
    table, gate = random(5, H), random(B)
    options = (;
        score_mod=make(table, gate), mask_mod=(b, h, i, j) -> documents[i, b] == documents[j, b],
        q_offset=1, bias=random(S, T), sinks=random(H), softcap=2.0, dropout=0.25, seed=3,
    )
    function reference(q, table, gate)
        all = Dict{Symbol,Any}(pairs(options))
        return reference_attention(q, k, v, push!(all, :score_mod => make(table, gate)))[1]
    end
    out, pullback = vjp(attention, q, k, v; options...)
    gradients = pullback(q)
    @test is_close(out, reference(q, table, gate))
    @test is_gradient(x -> sum(q .* reference(x, table, gate)), gradients.q, q)
    @test is_gradient(x -> sum(q .* reference(q, x, gate)), gradients.score_mod.table, table)
    @test is_gradient(x -> sum(q .* reference(q, table, x)), gradients.score_mod.gate, gate)
    @test keys(gradients) == (:q, :k, :v, :bias, :sinks, :score_mod, :alibi_slopes)
    @test same_bits(out, attention(q, k, v; options...))
    @test same_bits(gradients.score_mod.table, pullback(q).score_mod.table)

    tokens = map(x -> reshape(x, D, size(x, 2), :), (q, k, v))
    packed, pullback = vjp(packed_attention, tokens..., 0:T:2T, 0:S:2S; options...)
    @test same_bits(vec(packed), vec(out))
    @test is_close(pullback(tokens[1]).score_mod.table, gradients.score_mod.table)
end

struct Parametric{A<:AbstractMatrix}
    table::A
    unused::Vector{Float64}
end

struct Concrete
    table::Matrix{Float64}
    unused::Vector{Float64}
end

(layer::Union{Parametric,Concrete})(s, b, h, i, j) = s + layer.table[abs(i - j)+1, h]

# NNlib's formula.
stable_sigmoid(x) = (t = exp(-abs(x)); ifelse(x >= 0, inv(1 + t), t / (1 + t)))

@testset "gradients of what is captured" begin
    x, table = random(4, 2, 5), random(5, 2)
    cases = Any[
        (w -> Parametric(w, ones(2))) => g -> g.table,
        (w -> Concrete(w, ones(2))) => g -> g.table,
        (w -> (s, b, h, i, j) -> s * w[1] + w[j, end] * sum(w)) => g -> g.w,
        (w -> (model = (; layers=(w, w)); (s, b, h, i, j) -> s * model.layers[1][i] +
                                                             model.layers[2][j])) =>
            g -> sum(g.model.layers),
        (w -> (t = w'; (s, b, h, i, j) -> s + t[h, j])) => g -> collect(g.t'),
    ]
    @testset "$n" for (n, (make, pick)) in enumerate(cases)
        out, gradients = scored(x, make(table))
        @test is_close(out, reference_scored(x, make(table)))
        @test is_captured_gradient(make, x, pick(gradients), table)
    end
    @test isnothing(scored(x, Concrete(table, ones(2)))[2].unused)

    gated(w) = (s, b, h, i, j) -> s * stable_sigmoid(w[j, h])
    @test is_captured_gradient(gated, x, scored(x, gated(zero(table)))[2].w, zero(table))

    mixed(a, c) = (s, b, h, i, j) -> s * a[h] + c[j]
    a, c = random(Float16, 2), random(Float32, 5)
    gradients, exact = scored(x, mixed(a, c))[2], scored(x, mixed(wide(a), wide(c)))[2]
    @test gradients.a == Float16.(exact.a) && gradients.c == Float32.(exact.c)

    half = narrow(BFloat16, table)
    gradient = scored(x, gated(half))[2].w
    @test eltype(gradient) === BFloat16 && is_close(gradient, scored(x, gated(wide(half)))[2].w)
end

@testset "a gradient that is not known is never a number" begin
    x, table = random(4, 2, 5), random(5, 2)
    scaled(t) = (s, b, h, i, j) -> s / t
    @test scored(x, scaled(0.5))[2].t isa NoDerivative
    layer = Concrete(table, [])
    for (f, pick) in Any[
        ((s, b, h, i, j) -> s + exp.(table)[j, h]) => g -> g.table,
        ((s, b, h, i, j) -> s + table'[h, j]) => g -> g.table,
        ((s, b, h, i, j) -> s * layer.table[1] + layer.table[j]) => g -> g.layer.table,
    ]
        out, gradients = scored(x, f)
        @test is_close(out, reference_scored(x, f)) && pick(gradients) isa Matrix{NoDerivative}
    end

    boxed = table
    boxed = 2boxed
    @test contains(refusal(() -> scored(x, (s, b, h, i, j) -> s + boxed[j])), r"boxed .*`let`")
    holder = Dict(:t => 2.0)
    @test contains(refusal(() -> scored(x, (s, b, h, i, j) -> s * holder[:t])), "holder is a Dict")
    @test isnothing(scored(x, (s, b, h, i, j) -> s * length(holder))[2])
end

@testset "a changed closure is never stale" begin
    x, table, factor = random(4, 2, 5), random(5), Ref(1.0)
    f = Opaque((s, b, h, i, j) -> s * factor[] + table[j])
    for change in (() -> nothing, () -> factor[] = 3.0, () -> table[2] = 4.0)
        change()
        @test is_close(attention(x, x, x; score_mod=f), reference_scored(x, f))
    end
end

@testset "block masks" begin
    T, S, H, B = 300, 270, 2, 2
    reach = [140 10; 0 400]
    near(b, h, i, j) = (j <= i) & (i - j <= reach[h, b])
    mask = block_mask(near, B, H, T, S)
    visible = dense(near, S, T, H, B)
    tile(n, length) = 128(n-1)+1:min(128n, length)
    @test mask.kinds == map(CartesianIndices(mask.kinds)) do index
        part = visible[tile(index[1], S), tile(index[2], T), index[3], index[4]]
        return any(part) + all(part)
    end
    @test dense(mask, S, T, H, B) == visible

    masked(q, k, f, q_offset) = attention(q, k, k; mask_mod=Opaque(f), q_offset)
    q, k = random(2, H, T + 100, B), random(2, 1, S + 130, B)
    for q_offset in (0, -20, 150)
        expected = dense((b, h, i, j) -> near(b, h, i + q_offset, j), S + 130, T + 100, H, B)
        @test is_close(masked(q, k, mask, q_offset), attention(q, k, k; mask=expected))
    end
    far(b, h, i, j) = i - j > 200 * (h - b)
    for sizes in [(1, 1, T, S), (B, H, 0, S)]
        @test is_close(masked(q, k, block_mask(far, sizes...), 0), masked(q, k, far, 0))
    end
    @test size(block_mask((b, h, i, j) -> j <= i, nothing, 8, T, S).kinds) == (3, 3, 1, 1)
    @test contains(refusal(() -> block_mask(near, nothing, H, T, S)), "batch is nothing")
    @test contains(refusal(() -> block_mask(near, B, H, -1, S)), "q_len is -1")
end

@testset "refusals" begin
    x, table = random(4, 2, 3), random(3, 3, 2)
    message(f) = refusal(() -> attention(x, x, x; score_mod=Opaque(f)))
    @test contains(message((s, b, h, i, j) -> i > j ? s : 0), r"`\?:`.*expected `ifelse`")
    @test contains(message((s, b, h, i, j) -> (i > 1 && j > 1) * s), "`&&`")
    @test contains(message((s, b, h, i, j) -> atan(s)), "calls `atan`")
    @test contains(message((s, b, h, i, j) -> s & 1), "calls `&`")
    @test contains(message((s, b, h, i, j) -> table[i/2]), "floor(Int, x)")
    @test contains(message((s, b, h, i, j) -> table[i, j]), "has 2 indices")
    @test contains(message((s, b, h, i, j) -> sum(table[:, j, h])), "slice")
    @test contains(message((s, b, h, i, j) -> i + typemax(UInt64)), "UInt64")
    @test contains(message((s, b, h, i, j) -> (s, s)), "expected one number")
    @test contains(message((s, b, h, i, j) -> foldl(+, 1:2000; init=s)), "over 1024 operations")
    @test contains(refusal(() -> attention(x, x, x; score_mod=table)), "(score, b, h, i, j)")
    @test contains(refusal(() -> attention(x, x, x; mask_mod=+)), "expected Bool")
end
