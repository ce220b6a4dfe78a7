module Example
include("../../../examples/flux/train.jl")
end

@testset "BFloat16 training keeps up with Float32" begin
    # Julia's own source: a text that every installation has.
    text = Example.read_text(Base.find_source_file("abstractarray.jl"))
    corpus = Example.Corpus(text; context=Example.CONTEXT)
    single, half = (Example.train(T, corpus; steps=100) for T in (Float32, BFloat16))
    @test half ≈ single rtol = Example.TOLERANCE

    frequencies = [average(corpus.validation .== token) for token in unique(corpus.validation)]
    best_without_context = -sum(p -> p * log(p), frequencies)
    @test half < 0.9best_without_context

    model = Example.transformer(Xoshiro(0); alphabet=length(corpus.alphabet))
    batch = Example.windows(corpus.training, [1, 2], Example.CONTEXT)
    narrowed = Example.with_eltype(BFloat16, model)
    (gradient,) = Example.Flux.gradient(Example.loss, narrowed, batch)
    @test narrowed(batch[1]) isa Array{BFloat16,3}
    @test all(x -> x isa Array{BFloat16}, Example.Flux.trainables(gradient))
end
