# The weights are v's gradient, when each column of d_out picks some queries. So they come from the
# kernels' own logits and mask, whatever the options.

"""
    attention_weights(q, k; sum_queries=false, options...)

The weights by which [`attention`](@ref) with these options multiplies `v`, dropout included:
`(S, T, H, B...)`, in `Float32`, or `Float64` for `Float64`. With `sum_queries=true` it gives their
sums over the queries, `(S, H, B...)`, in linear memory. Both have gradients.
"""
attention_weights(q, k; options...) = evaluate(attention_weights, (q, k), values(options))

# A pair costs more with each query of its chunk, and each chunk is two calls.
const CHUNK_QUERIES = 64
query_dimension(spec) = findfirst('T', reverse(uppercase(spec.axes)))
const QUERY_DIMENSIONS = filter(!isnothing, map(query_dimension, INPUTS))

function forward(
    ::typeof(attention_weights), keep::Bool, q::AbstractArray, k::AbstractArray;
    sum_queries::Bool=false, bias_gradient::Bool=true, slopes_gradient::Bool=true, options...,
)
    given, functions = attention_inputs(keep, q, k, k; options...)
    call(:trueattn_attention_check, pack_inputs(given, functions))
    isnothing(given.q_starts) || throw(ArgumentError("attention_weights takes no packed sequences"))
    inputs, scale = with_trained_scale(with_wide_own_keys(given), get(options, :scale, nothing))
    T, (_, H, q_len, batch...), kv_len = eltype(inputs.q), size(q), size(inputs.k, 3)
    chunks = sum_queries ? [1:q_len] : collect(Iterators.partition(1:q_len, CHUNK_QUERIES))

    # Weights are seen as (N, H, S, B...), like v, with a row for each query or one for all.
    like_v(weights) = PermutedDimsArray(
        reshape(weights, kv_len, sum_queries ? 1 : q_len, H, batch...), (2, 3, 1, 4:ndims(q)...)
    )
    part(weights, rows) = selectdim(like_v(weights), 1, sum_queries ? (1:1) : rows)
    function gradients_of(rows, v, trained)
        own = (; for_queries(inputs, rows)..., v)
        outputs = attention_forward(own, functions, true, nothing)
        picks = sum_queries ? true : strided(v, rows .== reshape(rows, 1, 1, :))
        d_out = allocate(outputs.out) .= picks
        return attention_backward(own, functions, outputs, d_out, nothing, trained(own))
    end

    weights = allocate(q, T, (kv_len, (sum_queries ? () : q_len)..., H, batch...))
    for rows in chunks
        v = cotangent(part(weights, rows), nothing)
        part(weights, rows) .= gradients_of(rows, v, own -> (; own.v)).v
    end

    # The weights' product with dy is that of d_out with the output, when dy takes v's place.
    function pullback(dy)
        trained(own) = (;
            trained_inputs(own, bias_gradient, slopes_gradient)...,
            v=nothing, real_tables=trained_tables(functions),
        )
        sums = map(x -> isnothing(x) ? x : fill!(allocate(x, T, size(x)), 0), trained(inputs))
        d_weights = cotangent(weights, dy)
        for rows in chunks
            parts = gradients_of(rows, copied(T, part(d_weights, rows)), trained)
            for (name, x) in pairs(parts)
                isnothing(x) || (rows_of(name, sums[name], rows) .+= widened.(x))
            end
        end
        return weights_gradients(given, by_argument(sums, functions, scale))
    end
    return weights, pullback
end

"The inputs in the type of the sums, without pages, and with a key head for each query head."
function with_wide_own_keys(inputs::NamedTuple)
    (; q, bias, page_table) = inputs
    T, H = sum_type(eltype(q)), size(q, 2)
    k = copied(T, inputs.k)
    isnothing(page_table) || (k = gathered(k, page_table))
    # Heads that share keys would share v's gradient too.
    k = repeat(k; inner=ntuple(d -> d == 2 ? H ÷ size(k, 2) : 1, ndims(k)))
    return (; inputs..., q=copied(T, q), k, v=k, bias=copied(T, bias), page_table=nothing)
end

"A page out of range is NaN, which is harmless in the padding. These pages count from 0."
function gathered(pool::AbstractArray, table::AbstractArray)
    ndims(pool) == 4 ||
        throw(ArgumentError("k has size $(size(pool)); expected (D, G, page size, pages)"))
    pages = cat(pool, fill!(allocate(pool, eltype(pool), size(pool)[1:3]), NaN); dims=4)
    places = ifelse.(0 .<= table .< size(pool, 4), table .+ 1, size(pages, 4))
    kv_len = size(pool, 3) * size(table, 1)
    return reshape(pages[:, :, :, vec(places)], size(pool)[1:2]..., kv_len, size(table)[2:end]...)
end

function rows_of(name::Symbol, x, rows)
    d = get(QUERY_DIMENSIONS, name, nothing)
    return isnothing(d) || isnothing(x) || size(x, d) == 1 ? x : selectdim(x, d, rows)
end

"The inputs of the call that has only these queries."
function for_queries(inputs::NamedTuple, rows::AbstractUnitRange)
    own = (; inputs..., (x => rows_of(x, inputs[x], rows) for x in keys(QUERY_DIMENSIONS))...)
    skipped = first(rows) - 1
    later(offset) = min(offset, typemax(Int64) - skipped) + skipped
    shifted(f, x) = isnothing(x) ? x : broadcast!(f, allocate(x, Int64, size(x)), x)
    has_arrays = !isnothing(own.q_offsets) || !isnothing(own.q_positions)
    return (;
        own..., q_lengths=shifted(n -> max(n, skipped) - skipped, own.q_lengths),
        q_offsets=shifted(later, own.q_offsets), flags=own.flags | HAS_Q_OFFSET * !has_arrays,
        q_offset=has_arrays ? nothing : later(something(own.q_offset, 0)),
    )
end

"Undoes `with_wide_own_keys`."
function weights_gradients(given::NamedTuple, gradients::NamedTuple)
    (D, G, rest...), is_paged = size(given.k), !isnothing(given.page_table)
    by_group(d_k) = sum(reshape(d_k, D, size(d_k, 2) ÷ G, G, rest...); dims=2)
    k = is_paged ? nothing : reshape(by_group(gradients.k), size(given.k))
    narrow = map((d, x) -> copied(eltype(x), d), (; gradients[TRAINED]..., k), given[TRAINED])
    paged = is_paged ? (; k=no_derivative(given.k)) : (;)
    return Base.structdiff(merge(gradients, narrow, paged), NamedTuple{(:v,)})
end
