Flux.@layer MultiHeadAttention

function TrueAttn.MultiHeadAttention(layer::Flux.MultiHeadAttention)
    (; nheads, q_proj, k_proj, v_proj, attn_drop, out_proj) = layer
    return MultiHeadAttention(nheads, q_proj, k_proj, v_proj, attn_drop, out_proj)
end

function TrueAttn.MultiHeadAttention(dims::Union{Int,Pair}; options...)
    return MultiHeadAttention(Flux.MultiHeadAttention(dims; options...))
end

function TrueAttn.dropout_and_seed(drop::Flux.Dropout, like)
    is_training(drop, like) && drop.p > 0 || return (0.0, nothing)
    drop.dims isa Colon || refuse_shared_dropout(drop.dims)
    return Float64(drop.p), TrueAttn.draw_seed(drop.rng, like)
end

function refuse_shared_dropout(dims)
    throw(ArgumentError("attn_drop has dims=$dims; expected `:`, as each weight is dropped alone"))
end
