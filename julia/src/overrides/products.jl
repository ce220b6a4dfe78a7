# Matrix products through `linear`.

"`C .= α * A * B + β * C`, with one rounding. A vector is a column."
function multiply!(C::AbstractVecOrMat{BFloat16}, A, B, α::Real=true, β::Real=false)
    out, left, right = map(x -> ndims(x) == 1 ? reshape(x, :, 1) : x, (C, A, B))
    fit(C, A, B) || refuse_sizes(C, A, B)
    scale, kept = widened(α), widened(β)
    if isone(scale) && iszero(kept) && eltype(A) === eltype(B) === BFloat16 && is_strided(out)
        x, weight = map(factor -> Base.unalias(C, strided(out, factor)), (right, left))
        linear!(out, x, weight, nothing)
        return C
    end
    in_float32!(out, right, left; accumulates=!iszero(kept)) do sums, x, weight
        # As in BLAS, what is scaled by zero is not read, and so may hold NaN.
        product = iszero(scale) ? false : linear(x, weight)
        sums .= iszero(kept) ? scale .* product : scale .* product .+ kept .* sums
    end
    return C
end

"""
`C[:, :, i] = A[:, :, i] * B[:, :, i]` for strided arrays, where a batch of one is shared. The call
is prepared once, as that takes longer than a small product.
"""
function multiply_batch!(C::AbstractArray{BFloat16,3}, A::AbstractArray, B::AbstractArray)
    all(x -> size(x, 3) in (1, size(C, 3)), (A, B)) && fit(C, A, B) || refuse_sizes(C, A, B)
    isempty(C) && return C
    batches = (; x=Base.unalias(C, B), weight=Base.unalias(C, A), y=C)
    (; x, weight, y) = map(batch -> view(batch, :, :, 1), batches)
    steps = map(batch -> size(batch, 3) == 1 ? 0 : sizeof(BFloat16) * stride(batch, 3), batches)
    packed = pack(LinearArguments, (; x, weight=flipped(weight), y))
    with_context(:trueattn_linear, C, packed, FORWARD) do context
        for _ in axes(C, 3)
            call(:trueattn_linear, packed, FORWARD, context)
            foreach((name, step) -> advance!(packed, name, step), keys(steps), values(steps))
        end
    end
    return C
end

fit(C, A, B) = (size(A, 1), size(A, 2), size(B, 2)) == (size(C, 1), size(B, 1), size(C, 2))

function refuse_sizes(C, A, B)
    throw(DimensionMismatch("A has size $(size(A)), B $(size(B)) and C $(size(C)); " *
                            "expected (m, k), (k, n) and (m, n), and batches that agree"))
end

"The sum over `i` of `A[:, :, i] * B[:, :, i]` as one product, with a last dimension of 1."
function summed_products(A::AbstractArray{BFloat16,3}, B::AbstractArray{BFloat16,3})
    (rows, depth, batch), columns = size(A), size(B, 2)
    left = reshape(Array(A), rows, depth * batch)
    right = reshape(Array(PermutedDimsArray(B, (1, 3, 2))), depth * batch, columns)
    return reshape(linear(right, left), rows, columns, 1)
end

# `*` and `mul!` end in these two when neither BLAS nor a package has a method. So sparse and GPU
# arrays keep theirs, which methods of `mul!` would be ambiguous with.
function LinearAlgebra._generic_matmatmul!(
    C::AbstractVecOrMat{BFloat16}, A::AbstractVecOrMat{<:Narrow}, B::AbstractVecOrMat{<:Narrow},
    α::Real, β::Real,
)
    overrides_on_cpu(C, A, B) && return multiply!(C, A, B, α, β)
    general = Tuple{AbstractVecOrMat{BFloat16},AbstractVecOrMat,AbstractVecOrMat,Number,Number}
    return invoke(LinearAlgebra._generic_matmatmul!, general, C, A, B, α, β)
end

function LinearAlgebra._generic_matvecmul!(
    y::AbstractVector{BFloat16}, form, A::AbstractVecOrMat{<:Narrow}, x::AbstractVector{<:Narrow},
    α::Real, β::Real,
)
    overrides_on_cpu(y, A, x) && return multiply!(y, form == 'N' ? A : transpose(A), x, α, β)
    general = Tuple{AbstractVector,Any,AbstractVecOrMat,AbstractVector,Number,Number}
    return invoke(LinearAlgebra._generic_matvecmul!, general, y, form, A, x, α, β)
end

# LinearAlgebra passes two transposes on as their parents.
const Others = Union{CPUTransposed,Array{<:Integer},BitArray}

for (X, Y) in ((CPUArray, CPUArray), (CPUArray, Others), (Others, CPUArray))
    @eval function LinearAlgebra.dot(x::$X, y::$Y)
        is_overriding() && length(x) == length(y) ||
            return invoke(LinearAlgebra.dot, NTuple{2,AbstractArray}, x, y)
        return only(multiply!(Vector{BFloat16}(undef, 1), reshape(x, 1, length(x)), vec(y)))
    end
end
