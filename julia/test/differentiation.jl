# The logic of the ChainRulesCore extension.

using TrueAttn: NoDerivative

@testset "gradients go to their arguments and options" begin
    x = random(4, 2, 3)
    options = (; sinks=random(2), causal=true, bias=random(3, 3), alibi_slopes=ones(2), scale=0.5)
    gradients = vjp(attention, x, x, x; options...)[2](x)
    of_args, of_options = TrueAttn.tangents(gradients, (x, x, x), options)
    @test of_args === (gradients.q, gradients.k, gradients.v)
    @test keys(of_options) == keys(options)
    @test of_options.bias === gradients.bias && of_options.sinks === gradients.sinks
    @test isnothing(of_options.causal)
    @test of_options.scale isa NoDerivative && of_options.alibi_slopes isa Vector{Float64}

    fewer = vjp(attention, x, x, x; options..., bias_gradient=false, slopes_gradient=false)[2](x)
    @test isnothing(fewer.bias) && isnothing(fewer.alibi_slopes) && fewer.q == gradients.q
end

@testset "a missing derivative survives the chain rule, and cannot be applied" begin
    gradient = TrueAttn.no_derivative(ones(2))
    @test -(gradient .* [2, 3] .+ 1.0f0) ./ 0.5 isa Vector{NoDerivative}
    parameter = ones(Float32, 2)
    @test contains(refusal(() -> parameter .-= 0.1 .* gradient), "no derivative")
    @test contains(refusal(() -> sum(abs2, gradient)), "softcap")
end

@testset "cotangents may be absent, lazy or of another type" begin
    x = random(Float32, 4, 2, 3)
    (out, lse), pullback = vjp(attention, x, x, x; return_lse=true)
    @test pullback((nothing, lse)) == pullback((zero(out), lse))
    @test pullback((out, nothing)) == pullback((out, zero(lse)))
    @test pullback((reshape(1:24, 4, 2, 3), Float64.(lse))) ==
          pullback((reshape(Float32.(1:24), 4, 2, 3), lse))

    half = narrow(BFloat16, x)
    @test iszero(wide(vjp(attention, half, half, half; return_lse=true)[2]((nothing, lse)).v))
end
