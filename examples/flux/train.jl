# Trains a small character-level transformer on a text file, in Float32 and then in BFloat16, and
# fails unless the two validation losses end within 3% of each other.
#
#     julia --project=examples/flux examples/flux/train.jl TEXT_FILE [STEPS]

using BFloat16s: BFloat16
using Printf: @printf
using Random: Xoshiro
using Statistics: mean

include("corpus.jl")
include("model.jl")

const CONTEXT = 64
const BATCH = 16
const LEARNING_RATE = 3e-3
const TOLERANCE = 0.03

function loss(model, (inputs, targets))
    logits = model(inputs)
    # For BFloat16 logits, TrueAttn's fused kernel takes this call.
    return Flux.logitcrossentropy(logits, Flux.onehotbatch(targets, 1:size(logits, 1)))
end

function validation_loss(model, tokens)
    starts = first(1:CONTEXT:length(tokens)-CONTEXT, 256)
    return mean(start -> Float64(loss(model, windows(tokens, [start], CONTEXT))), starts)
end

"Trains with weights, activations and gradients of type `T`, and returns the validation loss."
function train(T, corpus; steps)
    rng = Xoshiro(0)
    # A step is often smaller than a BFloat16 weight's spacing, so steps add up in a Float32 copy.
    master = transformer(rng; alphabet=length(corpus.alphabet))
    optimiser = Flux.setup(Adam(LEARNING_RATE), master)
    for step in 1:steps
        starts = rand(rng, 1:length(corpus.training)-CONTEXT, BATCH)
        batch = windows(corpus.training, starts, CONTEXT)
        value, (gradient,) = Flux.withgradient(model -> loss(model, batch), with_eltype(T, master))
        Flux.adjust!(optimiser, LEARNING_RATE * (1 - (step - 1) / steps))
        Flux.update!(optimiser, master, gradient)
        step % 50 == 0 && @printf("%-8s step %4d  training loss %.3f\n", nameof(T), step, value)
    end
    return validation_loss(with_eltype(T, master), corpus.validation)
end

function read_arguments(arguments)
    length(arguments) in 1:2 || throw(ArgumentError("usage: train.jl TEXT_FILE [STEPS]"))
    steps = tryparse(Int, get(arguments, 2, "300"))
    something(steps, 0) > 0 ||
        throw(ArgumentError("STEPS is $(arguments[2]); expected a positive integer"))
    return Corpus(read_text(arguments[1]); context=CONTEXT), steps
end

function main(arguments)
    corpus, steps = try
        read_arguments(arguments)
    catch error
        error isa Union{ArgumentError,SystemError} || rethrow()
        println(stderr, sprint(showerror, error))
        return 2
    end
    single, half = (train(T, corpus; steps) for T in (Float32, BFloat16))
    gap = abs(half - single) / single
    @printf("validation loss: Float32 %.4f, BFloat16 %.4f, %.2f%% apart\n", single, half, 100gap)
    return gap <= TOLERANCE ? 0 : 1
end

abspath(PROGRAM_FILE) == @__FILE__() && exit(main(ARGS))
