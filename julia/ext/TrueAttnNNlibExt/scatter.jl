# This is also the gradient of `gather`, and so of Flux's `Embedding`.
function NNlib.scatter!(
    op::Union{typeof(+),typeof(-)}, out::CPUArray, x::AbstractArray{BFloat16}, places::AbstractArray
)
    general = Tuple{typeof(op),Vararg{AbstractArray,3}}
    is_overriding() || return invoke(NNlib.scatter!, general, op, out, x, places)
    return in_float32!(out, x; accumulates=true) do sums, terms
        NNlib.scatter!(op, sums, terms, places)
    end
end
