using ChainRulesCore: NoTangent, Tangent, ZeroTangent, @thunk, frule, rrule

@testset "the rule of $f" for (f, args) in [
    TrueAttn.softmax => (random(5, 3),),
    TrueAttn.gelu_erf => (random(5),),
    TrueAttn.maxpool => (random(6, 2), (2,)),
    TrueAttn.layernorm => (random(5, 3), random(5)),
    TrueAttn.logitcrossentropy => (random(5, 2), [1, 4]),
    attention => (random(4, 2, 3), random(4, 1, 5), random(4, 1, 5)),
]
    y, pullback = rrule(f, args...)
    expected_y, plain_pullback = vjp(f, args...)
    @test y == expected_y
    expected = map(gradient -> something(gradient, NoTangent()), values(plain_pullback(y)))
    @test pullback(@thunk y) == (NoTangent(), expected[eachindex(args)]...)
    @test all(iszero, pullback(ZeroTangent()))
end

@testset "a cotangent for the LSE alone" begin
    x = random(4, 2, 3)
    y, pullback = rrule(attention, x, x, x; return_lse=true)
    expected = vjp(attention, x, x, x; return_lse=true)[2]((nothing, y[2]))
    @test pullback(Tangent{typeof(y)}(ZeroTangent(), y[2]))[2] == expected.q
end

@testset "forward mode" begin
    x, t, bias = random(4, 2, 3), random(4, 2, 3), random(3, 3)
    @test frule((NoTangent(), t, ZeroTangent(), @thunk(t)), attention, x, x, x; bias) ==
          TrueAttn.jvp(attention, (; q=t, v=t), x, x, x; bias)

    options = (; bias, return_lse=true)
    moved = (NoTangent(), NoTangent(), ZeroTangent(), Tangent{typeof(options)}(; bias))
    _, t_y = frule(moved, TrueAttn.evaluate, attention, (x, x, x), options)
    @test Tuple(t_y) == TrueAttn.jvp(attention, (; bias), x, x, x; options...)[2]
end
