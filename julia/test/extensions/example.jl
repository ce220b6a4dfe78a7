module Example
include("../../../examples/flux/train.jl")
end

with_override() do
    # Julia's own source: a text that every installation has.
    text = Example.read_text(Base.find_source_file("abstractarray.jl"))
    corpus = Example.Corpus(text; context=Example.CONTEXT)
    frequencies = [average(corpus.validation .== token) for token in unique(corpus.validation)]
    best_without_context = -sum(p -> p * log(p), frequencies)

    @testset "the $make keeps up with Float32" for make in Example.MODELS
        single, half = Example.compare(make, corpus; steps=100)
        @test half.loss ≈ single.loss rtol = Example.TOLERANCE
        @test half.loss < 0.9best_without_context

        model = Example.with_eltype(BFloat16, make(Xoshiro(0); alphabet=length(corpus.alphabet)))
        batch = Example.windows(corpus.training, [1, 2], Example.CONTEXT)
        (gradient,) = Example.Flux.gradient(Example.loss, model, batch)
        @test model(batch[1]) isa Array{BFloat16,3}
        @test gradient.layers[1].weight isa Matrix{BFloat16}
        @test gradient.layers[end].weight isa Matrix{BFloat16}

        # A model that saw the characters it predicts would have a fine loss too.
        changed = copy(batch[1])
        changed[end, :] .= mod1.(changed[end, :] .+ 1, length(corpus.alphabet))
        @test same_bits(model(changed)[:, 1:end-1, :], model(batch[1])[:, 1:end-1, :])
    end
end
