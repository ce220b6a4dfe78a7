# When TrueAttn's methods of other packages' functions act, and on which arrays.

const OVERRIDES_NNLIB = Threads.Atomic{Bool}(false)

"""
    override_nnlib(on::Bool=true)

Give `BFloat16` arrays `Float32` sums and one rounding in what a Flux model is made of:

- NNlib's `softmax`, `logsoftmax`, `maxpool` and `meanpool`, on the CPU and on CUDA;
- on the CPU, matrix products, `dot`, `sum` and `mean`; NNlib's `batched_mul`, convolutions,
  `bias_act!` and `scatter`; and Flux's dense, recurrent and normalisation layers.

Their gradients follow. The choice holds for the whole process. Arrays that hold no `BFloat16` are
never affected.
"""
function override_nnlib(on::Bool=true)
    if on && !isempty(missing_flags())
        @warn "On this CPU, Julia's compiler can crash on BFloat16 arithmetic. Start Julia with " *
              join(missing_flags(), ' ') maxlog = 1
    end
    OVERRIDES_NNLIB[] = on
    return nothing
end

"""
    missing_flags() -> Vector{String}

The flags that this process should have been started with to compute in `BFloat16`. With
AVX512-BF16, the LLVM of Julia 1.12 crashes on the loops of BFloat16s.jl that it vectorises.
"""
function missing_flags()
    options, CPUID = Base.JLOptions(), Base.BinaryPlatforms.CPUID
    is_vectorising = options.opt_level >= 2 && unsafe_string(options.cpu_target) == "native"
    has_feature = Sys.ARCH === :x86_64 && CPUID.test_cpu_feature(CPUID.JL_X86_avx512bf16)
    is_affected = is_vectorising && has_feature && Base.libllvm_version < v"19"
    return is_affected ? ["-C", "native,-avx512bf16"] : String[]
end

is_overriding() = OVERRIDES_NNLIB[]

"For methods whose signature cannot tell where the arrays lie."
function overrides_on_cpu(arrays::AbstractArray...)
    is_on_cpu(x) = !Base.has_offset_axes(x) && (device(storage(x)) == CPU)
    return is_overriding() && storage(first(arrays)) isa Array && all(is_on_cpu, arrays)
end

# `StridedArray` would take in `CuArray`s, and be ambiguous with the methods of their packages.
const Viewed = Union{Array{BFloat16},SubArray{BFloat16,<:Any,<:Array}}
const Wrappable = Union{
    Viewed,Base.ReshapedArray{BFloat16,<:Any,<:Viewed},Adjoint{BFloat16,<:Viewed},
    Transpose{BFloat16,<:Viewed},PermutedDimsArray{BFloat16,<:Any,<:Any,<:Any,<:Viewed},
}

"`BFloat16`s in the CPU's memory."
const CPUArray{N} = Union{
    Array{BFloat16,N},Base.ReshapedArray{BFloat16,N,<:Wrappable},SubArray{BFloat16,N,<:Wrappable},
    PermutedDimsArray{BFloat16,N,<:Any,<:Any,<:Wrappable},
}
const CPUTransposed = Union{Adjoint{BFloat16,<:Wrappable},Transpose{BFloat16,<:Wrappable}}
const CPUInput = Union{CPUArray,CPUTransposed}

"The element types whose product with a `BFloat16` is one."
const Narrow = Union{BFloat16,Integer}
