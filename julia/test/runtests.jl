using Test
using TrueAttn

include("support.jl")
include("reference.jl")

# The core goes first, before any package has given `Core.BFloat16` its methods.
const CORE = [
    "library", "build", "arrays", "attention", "layers", "crossentropy", "differentiation",
    "operations", "functions", "derivatives", "overrides", "products", "corpus",
]

const EXTENSIONS = [
    "chainrules" => ["ChainRulesCore"],
    "zygote" => ["Zygote"],
    "nnlib" => ["NNlib", "Zygote", "BFloat16s"],
    "nnlib_sums" => ["NNlib", "Zygote", "BFloat16s"],
    "flux" => ["Flux", "BFloat16s"],
    "flux_models" => ["Flux", "BFloat16s"],
    "example" => ["Flux", "BFloat16s"],
    "cuda" => ["CUDA", "Flux", "NNlib", "BFloat16s"],
]

is_chosen(name) = isempty(ARGS) || name in ARGS

for name in setdiff(ARGS, CORE, first.(EXTENSIONS))
    error("there is no test named $name; expected any of $([CORE; first.(EXTENSIONS)])")
end

@testset "TrueAttn" verbose = true begin
    @testset "$name" for name in filter(is_chosen, CORE)
        include("$name.jl")
    end
    @testset "extension: $name" for (name, packages) in filter(is_chosen ∘ first, EXTENSIONS)
        absent = filter(isnothing ∘ Base.find_package, packages)
        if isempty(absent)
            include("extensions/$name.jl")
        else
            skip(name, "not installed: " * join(absent, ", "))
        end
    end
end

# A test that was asked for by name must not seem to have passed.
isdisjoint(ARGS, SKIPPED) || exit(77)
