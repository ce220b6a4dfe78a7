# Trains a small transformer, a CNN and an LSTM on the characters of a text file, each in Float32
# and in BFloat16, and fails unless each pair of validation losses ends within 3%.
#
#     julia --project=examples/flux examples/flux/train.jl TEXT_FILE [STEPS]

using BFloat16s: BFloat16
using Printf: @printf
using Random: Xoshiro
using Statistics: mean, median

include("corpus.jl")
include("models.jl")

const CONTEXT = 64
const BATCH = 16
const LEARNING_RATE = 3e-3
const TOLERANCE = 0.03
const MODELS = (transformer, cnn, lstm)

function loss(model, (inputs, targets))
    logits = model(inputs)
    # For BFloat16 logits, TrueAttn's fused kernel takes this call.
    return Flux.logitcrossentropy(logits, Flux.onehotbatch(targets, 1:size(logits, 1)))
end

function validation_loss(model, tokens)
    starts = first(1:CONTEXT:length(tokens)-CONTEXT, 256)
    return mean(start -> Float64(loss(model, windows(tokens, [start], CONTEXT))), starts)
end

"The training of one model with weights, activations and gradients of type `T`."
function start(T, make, corpus)
    # A step is often smaller than a BFloat16 weight's spacing, so steps add up in a Float32 copy.
    master = make(Xoshiro(0); alphabet=length(corpus.alphabet))
    return (; T, master, optimiser=Flux.setup(Adam(LEARNING_RATE), master), seconds=Float64[])
end

function step!((; T, master, optimiser), batch, rate)
    (gradient,) = Flux.gradient(model -> loss(model, batch), with_eltype(T, master))
    Flux.adjust!(optimiser, rate)
    Flux.update!(optimiser, master, f32(gradient))
end

"The validation loss and the median time of a step, in Float32 and in BFloat16."
function compare(make, corpus; steps)
    rng, runs = Xoshiro(0), [start(T, make, corpus) for T in (Float32, BFloat16)]
    for step in 1:steps
        starts = rand(rng, 1:length(corpus.training)-CONTEXT, BATCH)
        batch = windows(corpus.training, starts, CONTEXT)
        rate = LEARNING_RATE * (1 - (step - 1) / steps)
        # The two take turns, so that other work on the machine slows both alike.
        foreach(run -> push!(run.seconds, @elapsed step!(run, batch, rate)), runs)
    end
    return map(runs) do (; T, master, seconds)
        model = with_eltype(T, master)
        return (; loss=validation_loss(model, corpus.validation), seconds=median(seconds))
    end
end

function report(make, single, half)
    gap = abs(half.loss - single.loss) / single.loss
    println(nameof(make))
    for (name, run) in ("Float32" => single, "BFloat16" => half)
        @printf("  %-8s  validation loss %.4f, %.1f ms a step\n", name, run.loss, 1000run.seconds)
    end
    @printf("  %.2f%% apart, in %.2f times the time\n", 100gap, half.seconds / single.seconds)
    return gap <= TOLERANCE
end

function read_arguments(arguments)
    length(arguments) in 1:2 || throw(ArgumentError("usage: train.jl TEXT_FILE [STEPS]"))
    steps = tryparse(Int, get(arguments, 2, "300"))
    something(steps, 0) > 0 ||
        throw(ArgumentError("STEPS is $(arguments[2]); expected a positive integer"))
    return Corpus(read_text(arguments[1]); context=CONTEXT), steps
end

"Runs this script again with the flags that Julia needs on this CPU, and returns its exit status."
function restart(arguments)
    julia = `$(Base.julia_cmd()) --project=$(Base.active_project()) --threads=$(Threads.nthreads())`
    process = run(ignorestatus(`$julia $(TrueAttn.missing_flags()) $(@__FILE__) $arguments`))
    return success(process) ? 0 : max(process.exitcode, 1)
end

function main(arguments)
    corpus, steps = try
        read_arguments(arguments)
    catch error
        error isa Union{ArgumentError,SystemError} || rethrow()
        println(stderr, sprint(showerror, error))
        return 2
    end
    isempty(TrueAttn.missing_flags()) || return restart(arguments)
    TrueAttn.override_nnlib()
    agreements = [report(make, compare(make, corpus; steps)...) for make in MODELS]
    return all(agreements) ? 0 : 1
end

abspath(PROGRAM_FILE) == @__FILE__() && exit(main(ARGS))
