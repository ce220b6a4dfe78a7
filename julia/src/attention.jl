"""
    attention(q, k, v; options...) -> out
    attention(q, k, v; return_lse=true, options...) -> (out, lse)

Fused attention over `q` `(D, H, T, B...)`, `k` `(D, G, S, B...)` and `v` `(E, G, S, B...)`, with
none to four batch dimensions. Each of the `G` key heads serves `H ÷ G` adjacent query heads. `out`
is `(E, H, T, B...)`; `lse`, the log of each row's denominator, is `(T, H, B...)`.

Query `i` stands at the key position `p = i + q_offset`. Positions count from 1, like indices.

| Option | Value | Meaning |
|:--|:--|:--|
| `bias` | broadcasts to `(S, T, H, B...)` | Added to the scores. `-Inf` hides the pair. |
| `bias_gradient` | `true` | `false` spares the work of a constant bias's gradient. |
| `mask` | `Bool`s, like `bias` | `true` is visible. |
| `causal` | `false` | Key `j` is visible if `j <= p`. |
| `window` | `(left, right)` | Visible if `p - left <= j <= p + right`; `nothing` is unbounded. |
| `q_offset` | integer or `(B...)` | Needed for positions when `T != S`. |
| `q_positions` | `(T, B...)` | `p` itself, in place of `q_offset`. |
| `q_lengths`, `kv_lengths` | integer or `(B...)` | Later queries and keys are padding. |
| `q_segment_ids`, `kv_segment_ids` | `(T, B...)`, `(S, B...)` | Visible if the ids are equal. |
| `scale` | `1 / √D` | Multiplies the dot products. |
| `softcap` | above 0 | A score `x` becomes `softcap * tanh(x / softcap)`, before the bias. |
| `alibi_slopes` | `(H, B...)` | Subtracts `slope * abs(p - j)`. |
| `sinks` | `(H, B...)` | One more logit for each row, with no value. |
| `dropout` | in `[0, 1)` | The share of the weights that is dropped. |
| `seed` | integer or 0-d array | Fixes the dropout mask. Drawn with `rand` by default. |
| `dropout_origin` | four integers | Added to the mask's batch, head, query and key indices. |
| `page_table` | `(P, B...)` | `k` and `v` are `(D, G, page size, pages)`. Pages count from 1. |
| `row_invariant` | `false` | A query has the same bits alone as in the whole pass, on a GPU too. |
| `score_mod` | `(score, b, h, p, j) -> score` | Applied after `softcap`, `bias` and ALiBi. |
| `mask_mod` | `(b, h, p, j) -> Bool` | `true` is visible. See also [`block_mask`](@ref). |

The two functions are traced: they do arithmetic and index arrays, and branch only with `ifelse`.

`q`, `k`, `v`, `bias`, `sinks` and the float arrays that `score_mod` captures are differentiable,
through `out` and `lse`. Paged `k` and `v` are not.
"""
attention(q, k, v; options...) = evaluate(attention, (q, k, v), values(options))

"""
    packed_attention(q, k, v, q_starts, kv_starts; options...)

[`attention`](@ref) on `N` sequences whose tokens lie one after another: `q` is `(D, H, tokens)`, and
the starts are `[0; cumsum(lengths)]`. The result is that of the batch which padding each sequence
would give.

Options have `N` for `B...`, but `q_positions` and segment ids are packed like their tokens. By
default `q_offset` is each sequence's keys less its queries. With `page_table`, pass `nothing` for
`kv_starts`, and `kv_lengths`. `dropout_origin` may be `(4, N)`.
"""
function packed_attention(q, k, v, q_starts, kv_starts; options...)
    return evaluate(packed_attention, (q, k, v, q_starts, kv_starts), values(options))
end

const OPTIONAL = inputs_where(:presence, :optional)
const READERS = map(spec -> spec.types == :index ? integers : strided, INPUTS[OPTIONAL])
# The tables of functions are no option of their own.
const TRAINED = filter(!in(inputs_where(:presence, :function)), inputs_where(:derivative, :trained))
const GRADIENTS = map(name -> Symbol(:d_, name), TRAINED)

# With `nothing` for the default of `return_lse`, the compiler can tell that the result is an array.
function forward(
    ::typeof(attention), keep::Bool, q::AbstractArray, k::AbstractArray, v::AbstractArray;
    bias_gradient::Bool=true, dropout::Real=0, seed=nothing, dropout_origin=nothing,
    return_lse::Optional{Bool}=nothing, score_mod=nothing, mask_mod=nothing, options...,
)
    query = primary(:q, q)
    fields = attention_fields(query, primary(:k, k), primary(:v, v); options...)
    functions = trace(query, keep, score_mod, mask_mod)
    inputs = (; fields..., dropout, dropout_words(fields, dropout, seed, dropout_origin)...)

    T = eltype(query)
    rows = (size(q, 3), size(q, 2), size(q)[4:end]...)
    out = allocate(query, T, (size(v, 1), size(q)[2:end]...))
    lse = return_lse === true ? allocate(query, sum_type(T), rows) : nothing
    outputs = (;
        out,
        lse,
        out_residue=keep && sizeof(T) == 2 ? allocate(out) : nothing,
        row_stats=keep ? allocate(query, sum_type(T), (2, rows...)) : nothing,
    )
    launch(
        :trueattn_attention_forward, query,
        pack_inputs(inputs, functions), pack(AttentionOutputs, outputs),
    )
    pullback(dy) = attention_backward(inputs, functions, outputs, dy, bias_gradient)
    return (isnothing(lse) ? out : (out, lse)), pullback
end

function forward(
    ::typeof(packed_attention), keep::Bool, q::AbstractArray, k::AbstractArray, v::AbstractArray,
    q_starts::AbstractArray, kv_starts::Optional{AbstractArray}; options...,
)
    y, pullback = forward(attention, keep, q, k, v; q_starts, kv_starts, options...)
    in_order = (; q=nothing, k=nothing, v=nothing, q_starts=nothing, kv_starts=nothing)
    return y, dy -> merge(in_order, pullback(dy))
end

function pack_inputs(inputs::NamedTuple, functions::Optional{Functions})
    return pack(AttentionInputs, isnothing(functions) ? inputs : merge(inputs, functions.fields))
end

function attention_backward(
    inputs::NamedTuple, functions::Optional{Functions}, outputs::NamedTuple, dy, bias_gradient::Bool
)
    d_out, d_lse = isnothing(outputs.lse) ? (dy, nothing) : dy
    trained = merge(NamedTuple{TRAINED}(inputs), (; bias=bias_gradient ? inputs.bias : nothing))
    paged = isnothing(inputs.page_table) ? (;) : (; inputs.k, inputs.v)
    results = map(allocate, merge(trained, map(Returns(nothing), paged)))
    gradients = (;
        d_out=cotangent(outputs.out, d_out),
        d_lse=isnothing(d_lse) ? nothing : cotangent(outputs.lse, d_lse),
        NamedTuple{GRADIENTS}(Tuple(results))...,
        d_real_tables=allocate_table_gradients(functions),
    )
    launch(
        :trueattn_attention_backward, inputs.q, pack_inputs(inputs, functions),
        pack(AttentionOutputs, outputs), pack(AttentionGradients, gradients),
    )
    of_functions = function_gradients(functions, gradients.d_real_tables)
    return merge(results, map(no_derivative, paged), of_functions)
end

"The fields of `AttentionInputs`, but for those of dropout."
function attention_fields(
    q, k, v;
    bias::Optional{AbstractArray}=nothing,
    mask::Optional{AbstractArray}=nothing,
    causal::Bool=false,
    window=nothing,
    q_offset::Optional{Union{Integer,AbstractArray}}=nothing,
    q_positions::Optional{AbstractArray}=nothing,
    q_lengths::Optional{Union{Integer,AbstractArray}}=nothing,
    kv_lengths::Optional{Union{Integer,AbstractArray}}=nothing,
    q_segment_ids::Optional{AbstractArray}=nothing,
    kv_segment_ids::Optional{AbstractArray}=nothing,
    scale::Optional{Real}=nothing,
    softcap::Optional{Real}=nothing,
    alibi_slopes::Optional{AbstractArray}=nothing,
    sinks::Optional{AbstractArray}=nothing,
    page_table::Optional{AbstractArray}=nothing,
    row_invariant::Bool=false,
    q_starts::Optional{AbstractArray}=nothing,
    kv_starts::Optional{AbstractArray}=nothing,
)
    window isa Optional{NTuple{2,Optional{Integer}}} || throw(ArgumentError(
        "window is $(repr(window)); expected (left, right), each an integer or nothing"))
    window_left, window_right = something(window, (nothing, nothing))
    q_offsets, offset = q_offset isa AbstractArray ? (q_offset, nothing) : (nothing, q_offset)
    flags = CAUSAL * causal | HAS_SCALE * !isnothing(scale) | HAS_SOFTCAP * !isnothing(softcap) |
            HAS_WINDOW_LEFT * !isnothing(window_left) |
            HAS_WINDOW_RIGHT * !isnothing(window_right) | HAS_Q_OFFSET * !isnothing(offset) |
            ROW_INVARIANT * row_invariant
    given = (;
        bias, mask, q_offsets, q_positions, q_lengths, kv_lengths, q_segment_ids, kv_segment_ids,
        alibi_slopes, sinks, q_starts, kv_starts, page_table,
    )
    arrays = map((read, x) -> read(q, x), READERS, NamedTuple{OPTIONAL}(given))
    return (;
        q, k, v, arrays..., q_positions=counted_from_zero(arrays.q_positions),
        page_table=counted_from_zero(arrays.page_table),
        flags, window_left, window_right, scale, softcap, q_offset=offset,
    )
end

counted_from_zero(positions) = positions

function counted_from_zero(positions::AbstractArray{<:Union{Int32,Int64}})
    shifted = allocate(positions, Int64, size(positions))
    return shifted .= max.(positions, typemin(Int64) + 1) .- 1
end

function dropout_words(fields::NamedTuple, dropout::Real, seed, origin)
    dropout > 0 || return (; q_dropout_words=nothing, kv_dropout_words=nothing)
    # A wrong shape is to be blamed on the argument, not on the words that are sized after it.
    call(:trueattn_attention_check, pack(AttentionInputs, fields))
    (; q, k, q_starts, kv_starts, page_table) = fields
    words(count, more...) = allocate(q, UInt32, (2, count, size(q, 2), more..., size(q)[4:end]...))
    key_count = size(k, 3) * (isnothing(page_table) ? 1 : size(page_table, 1))
    # Paged keys are not packed.
    sequences = isnothing(q_starts) || !isnothing(kv_starts) ? () : (size(q_starts, 1) - 1,)
    q_words, kv_words = words(size(q, 3)), words(key_count, sequences...)
    arguments = (;
        q_words, kv_words, q_starts, kv_starts, seed_field(q, seed)...,
        (isnothing(q_starts) ? origin_field : packed_origin_field)(q, origin)...,
    )
    call(:trueattn_dropout_words, pack(DropoutArguments, arguments), context(q))
    return (; q_dropout_words=q_words, kv_dropout_words=kv_words)
end

seed_field(like, ::Nothing) = (; seed=rand(UInt64))
seed_field(like, seed::Integer) = (; seed)
seed_field(like, seed::AbstractArray{<:Union{Int64,UInt64},0}) = (; seeds=strided(like, seed))

function seed_field(like, seed)
    throw(ArgumentError("seed is $(repr(seed)); expected an integer, or a 0-d 64-bit array"))
end

origin_field(like, ::Nothing) = (;)
origin_field(like, origin::NTuple{4,Integer}) = (; origin)
origin_field(like, origin::AbstractVector{<:Integer}) = (; origins=integers(like, origin))

function origin_field(like, origin)
    throw(ArgumentError("dropout_origin is $(repr(origin)); expected (batch, head, query, key)"))
end

packed_origin_field(like, origin) = origin_field(like, origin)
packed_origin_field(like, origin::AbstractMatrix{<:Integer}) = (; origins=integers(like, origin))
