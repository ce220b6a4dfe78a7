# BFloat16 to Float32 and back, for work that another package does well in Float32.
#
# These work on the bits: that needs no BFloat16s.jl, and vectorises, where LLVM's own rounding is a
# function call or, with AVX512-BF16, can crash the compiler.

"`x` with its `BFloat16`s as `Float32`s. Anything else is left as it is."
widened(x) = x
widened(x::BFloat16) = reinterpret(Float32, UInt32(reinterpret(UInt16, x)) << 16)
widened(x::AbstractArray{BFloat16}) = Array{Float32}(undef, size(x)) .= widened.(x)
widened(xs::Tuple) = map(widened, xs)

"The nearest `BFloat16`, with ties to even."
function rounded(x::Real)
    bits = reinterpret(UInt32, Float32(x))
    nearest = (bits + 0x7fff + (bits >> 16) & 0x1) >> 16
    # The carry could turn a NaN into an infinity or a zero.
    return reinterpret(BFloat16, ifelse(isnan(x), 0x7fc0, nearest % UInt16))
end

rounded(x::BFloat16) = x
rounded(x::AbstractArray) = Array{BFloat16}(undef, size(x)) .= rounded.(x)
rounded(xs::Tuple) = map(rounded, xs)

"""
Runs `f!(out, inputs...)` on `Float32` arrays, and rounds its result once into `out`. Only with
`accumulates` does `f!` see what `out` held.
"""
function in_float32!(f!, out::AbstractArray{BFloat16}, inputs...; accumulates::Bool=false)
    sums = accumulates ? widened(out) : Array{Float32}(undef, size(out))
    f!(sums, map(x -> convert(Array{Float32}, widened(x)), inputs)...)
    return out .= rounded.(sums)
end
