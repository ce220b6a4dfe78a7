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
| `scale` | `1 / √D` | Multiplies the dot products. To train it, pass an array of one element. |
| `softcap` | above 0 | A score `x` becomes `softcap * tanh(x / softcap)`, before the bias. |
| `alibi_slopes` | `(H, B...)` | Subtracts `slope * abs(p - j)`. |
| `slopes_gradient` | `true` | `false` spares the work of constant slopes' gradient. |
| `sinks` | `(H, B...)` | One more logit for each row, with no value. |
| `dropout` | in `[0, 1)` | The share of the weights that is dropped. |
| `seed` | integer or 0-d array | Fixes the dropout mask. Drawn with `rand` by default. |
| `dropout_origin` | four integers | Added to the mask's batch, head, query and key indices. |
| `page_table` | `(P, B...)` | `k` and `v` are `(D, G, page size, pages)`. Pages count from 1. |
| `row_invariant` | `false` | A query has the same bits alone as in the whole pass, on a GPU too. |
| `score_mod` | `(score, b, h, p, j) -> score` | Applied after `softcap`, `bias` and ALiBi. |
| `mask_mod` | `(b, h, p, j) -> Bool` | `true` is visible. See also [`block_mask`](@ref). |

The two functions are traced: they do arithmetic and index arrays, and branch only with `ifelse`.

Every float array, and those that `score_mod` captures, is differentiable through `out` and `lse`.
Paged `k` and `v` are not.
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

"What the passes after a forward pass need. Calling it is the backward pass."
struct Pass
    inputs::NamedTuple
    functions::Optional{Functions}
    outputs::NamedTuple
    scale::Optional{TrainedScale}
    trained::NamedTuple
end

# With `nothing` for the default of `return_lse`, the compiler can tell that the result is an array.
function forward(
    ::typeof(attention), keep::Bool, q::AbstractArray, k::AbstractArray, v::AbstractArray;
    bias_gradient::Bool=true, slopes_gradient::Bool=true, return_lse::Optional{Bool}=nothing,
    options...,
)
    given, functions = attention_inputs(keep, q, k, v; options...)
    inputs, scale = with_trained_scale(given, get(options, :scale, nothing))
    outputs = attention_forward(inputs, functions, keep, return_lse)
    y = isnothing(outputs.lse) ? outputs.out : (outputs.out, outputs.lse)
    trained = trained_inputs(inputs, bias_gradient, slopes_gradient)
    return y, Pass(inputs, functions, outputs, scale, trained)
end

function forward(
    ::typeof(packed_attention), keep::Bool, q::AbstractArray, k::AbstractArray, v::AbstractArray,
    q_starts::AbstractArray, kv_starts::Optional{AbstractArray}; options...,
)
    y, pullback = forward(attention, keep, q, k, v; q_starts, kv_starts, options...)
    in_order = (; q=nothing, k=nothing, v=nothing, q_starts=nothing, kv_starts=nothing)
    return y, dy -> merge(in_order, pullback(dy))
end

function (pass::Pass)(dy)
    (; inputs, functions, outputs) = pass
    d_out, d_lse = isnothing(outputs.lse) ? (dy, nothing) : dy
    trained = (; pass.trained..., real_tables=trained_tables(functions))
    gradients = attention_backward(inputs, functions, outputs, d_out, d_lse, trained)
    paged = isnothing(inputs.page_table) ? (;) : map(no_derivative, (; inputs.k, inputs.v))
    return merge(by_argument(gradients, functions, pass.scale), paged)
end

"The gradients of the inputs, as those of the arguments."
function by_argument(gradients::NamedTuple, functions, scale)
    of_functions = function_gradients(functions, gradients.real_tables)
    # Callers may unpack these by position, so the order of the first ones is fixed.
    fixed = merge(gradients[(:q, :k, :v, :bias, :sinks)], of_functions)
    return merge(fixed, gradients[TRAINED], scale_gradients(scale, gradients.q))
end

function attention_inputs(
    keep::Bool, q, k, v; dropout::Real=0, seed=nothing, dropout_origin=nothing, score_mod=nothing,
    mask_mod=nothing, options...,
)
    query = primary(:q, q)
    fields = attention_fields(query, primary(:k, k), primary(:v, v); options...)
    functions = trace(query, keep, score_mod, mask_mod)
    words = dropout_words(fields, dropout, seed, dropout_origin)
    return (; fields..., dropout, words...), functions
end

"The inputs that get a gradient, with `nothing` for the others."
function trained_inputs(inputs::NamedTuple, bias_gradient::Bool, slopes_gradient::Bool)
    bias = bias_gradient ? inputs.bias : nothing
    alibi_slopes = slopes_gradient ? inputs.alibi_slopes : nothing
    paged = isnothing(inputs.page_table) ? (;) : (; k=nothing, v=nothing)
    return (; inputs[TRAINED]..., bias, alibi_slopes, paged...)
end

function pack_inputs(inputs::NamedTuple, functions::Optional{Functions})
    return pack(AttentionInputs, isnothing(functions) ? inputs : merge(inputs, functions.fields))
end

function attention_forward(inputs::NamedTuple, functions, keep::Bool, return_lse)
    (; q, v) = inputs
    T, rows = eltype(q), (size(q, 3), size(q, 2), size(q)[4:end]...)
    out = allocate(q, T, (size(v, 1), size(q)[2:end]...))
    outputs = (;
        out,
        lse=return_lse === true ? allocate(q, sum_type(T), rows) : nothing,
        out_residue=keep && sizeof(T) == 2 ? allocate(out) : nothing,
        row_stats=keep ? allocate(q, sum_type(T), (2, rows...)) : nothing,
    )
    launch(
        :trueattn_attention_forward, q, pack_inputs(inputs, functions),
        pack(AttentionOutputs, outputs),
    )
    return outputs
end

"The gradient of each array in `trained`."
function attention_backward(inputs::NamedTuple, functions, outputs, d_out, d_lse, trained)
    results = map(allocate, trained)
    gradients = (;
        d_out=cotangent(outputs.out, d_out),
        d_lse=isnothing(d_lse) ? nothing : cotangent(outputs.lse, d_lse),
        prefixed(:d_, results)...,
    )
    launch(
        :trueattn_attention_backward, inputs.q, pack_inputs(inputs, functions),
        pack(AttentionOutputs, outputs), pack(AttentionGradients, gradients),
    )
    return results
end

prefixed(prefix::Symbol, x::NamedTuple) = NamedTuple{Symbol.(prefix, keys(x))}(Tuple(x))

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
    scale::Optional{Union{Real,AbstractArray}}=nothing,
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
    scales, scale = scale isa AbstractArray ? (one_scale(scale), nothing) : (nothing, scale)
    flags = CAUSAL * causal | HAS_SCALE * !isnothing(scale) | HAS_SOFTCAP * !isnothing(softcap) |
            HAS_WINDOW_LEFT * !isnothing(window_left) |
            HAS_WINDOW_RIGHT * !isnothing(window_right) | HAS_Q_OFFSET * !isnothing(offset) |
            ROW_INVARIANT * row_invariant
    given = (;
        bias, mask, q_offsets, q_positions, q_lengths, kv_lengths, q_segment_ids, kv_segment_ids,
        alibi_slopes, sinks, q_starts, kv_starts, page_table, scales,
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
