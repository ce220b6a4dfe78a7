const Batch = AbstractArray{BFloat16,3}

plain_batch(x) = x
plain_batch(x::NNlib.BatchedAdjOrTrans) = PermutedDimsArray(parent(x), (2, 1, 3))

function NNlib.batched_mul!(C::Array{BFloat16,3}, A::Batch, B::Batch, α::Real=true, β::Real=false)
    if TrueAttn.overrides_on_cpu(C, A, B) && isone(α) && iszero(β)
        left, right = map(x -> TrueAttn.strided(C, plain_batch(x)), (A, B))
        return TrueAttn.multiply_batch!(C, left, right)
    end
    # NNlib calls `mul!` for each sample, which follows the override too.
    general = Tuple{Batch,Batch,Batch,Number,Number}
    return invoke(NNlib.batched_mul!, general, C, A, B, α, β)
end

# For a factor that the whole batch shares, NNlib would round each sample's gradient, then sum them.
function ChainRulesCore.rrule(f::typeof(NNlib.batched_mul), A::Batch, B::Batch)
    y, pullback = invoke(rrule, Tuple{typeof(f),Vararg{AbstractArray{<:Any,3},2}}, f, A, B)
    size(A, 3) != size(B, 3) && TrueAttn.overrides_on_cpu(y, A, B) || return y, pullback
    function shared_pullback(thunk)
        dy = TrueAttn.cotangent(y, unthunk(thunk))
        _, dA, dB = pullback(dy)
        if size(A, 3) == 1
            return NoTangent(), @thunk(TrueAttn.summed_products(dy, NNlib.batched_transpose(B))), dB
        end
        return NoTangent(), dA, @thunk(TrueAttn.summed_products(NNlib.batched_transpose(A), dy))
    end
    return y, shared_pullback
end
