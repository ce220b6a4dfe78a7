# The plain formulas, in Float64 and in Julia's order of dimensions.

average(x; dims=:) = sum(x; dims) / (length(x) ÷ length(sum(x; dims)))

"The element that broadcasting would take from `x` at `index`."
at(x::AbstractArray, index...) = x[ntuple(d -> size(x, d) == 1 ? 1 : index[d], ndims(x))...]
at(x::Number, index...) = x

function philox(counter::NTuple{4,UInt32}, seed::UInt64)
    key = (seed % UInt32, seed >> 32 % UInt32)
    for _ in 1:10
        left, right = widemul(counter[1], 0xd2511f53), widemul(counter[3], 0xcd9e8d57)
        counter = (
            (right >> 32) % UInt32 ⊻ counter[2] ⊻ key[1], right % UInt32,
            (left >> 32) % UInt32 ⊻ counter[4] ⊻ key[2], left % UInt32,
        )
        key = key .+ (0x9e3779b9, 0xbb67ae85)
    end
    return counter
end

"Whether dropout keeps the weight at (batch, head, query, key), each counted from 0."
function is_kept(rate, seed, (batch, head, query, key))
    row, column = (philox(UInt32.((index, head, batch, 0)), UInt64(seed)) for index in (query, key))
    return row[1] * column[3] + row[2] * column[4] >= floor(rate * 2^32)
end

"Returns `(out, lse)`. Options come as a `Dict`, so that this is compiled once."
function reference_attention(q, k, v, options::Dict{Symbol,Any})
    (D, H, T), S = size(q), size(k, 3)
    batches = CartesianIndices(size(q)[4:end])
    out, lse = zeros(size(v, 1), H, T, size(batches)...), zeros(T, H, size(batches)...)
    for (count, batch) in enumerate(batches), h in 1:H, i in 1:T
        b = Tuple(batch)
        option(name, default, index...) = at(get(options, name, default), index..., b...)
        column(x, head, token) = Float64[at(x, d, head, token, b...) for d in axes(x, 1)]
        g = cld(h, H ÷ size(k, 2))
        p = option(:q_positions, i + option(:q_offset, 0), i)
        left, right = something.(get(options, :window, (nothing, nothing)), Inf)
        visible = filter(1:S) do j
            i <= option(:q_lengths, T) && j <= option(:kv_lengths, S) &&
                option(:mask, true, j, i, h) && (j <= p || !option(:causal, false)) &&
                p - left <= j <= p + right &&
                option(:q_segment_ids, 0, i) == option(:kv_segment_ids, 0, j) &&
                get(options, :mask_mod, Returns(true))(count, h, p, j)
        end
        scores = map(visible) do j
            score = option(:scale, 1 / √D) * sum(column(q, h, i) .* column(k, g, j))
            cap = get(options, :softcap, nothing)
            score = isnothing(cap) ? score : cap * tanh(score / cap)
            score += option(:bias, 0, j, i, h) - option(:alibi_slopes, 0, h) * abs(p - j)
            return haskey(options, :score_mod) ? options[:score_mod](score, count, h, p, j) : score
        end
        total = sum(exp, scores; init=0.0) + exp(option(:sinks, -Inf, h))
        lse[i, h, b...] = log(total)
        rate, origin = option(:dropout, 0), get(options, :dropout_origin, (0, 0, 0, 0))
        for (j, score) in zip(visible, scores)
            is_kept(rate, option(:seed, 0), origin .+ (count, h, i, j) .- 1) || continue
            out[:, h, i, b...] += exp(score) / total / (1 - rate) * column(v, g, j)
        end
    end
    return out, lse
end

function reference_logsoftmax(x; dims=1)
    shifted = x .- maximum(x; dims)
    return shifted .- log.(sum(exp.(shifted); dims))
end

reference_softmax(x; dims=1) = exp.(reference_logsoftmax(x; dims))
reference_losses(x, y; dims=1) = -sum(y .* reference_logsoftmax(x; dims); dims)
onehot(indices, classes) = Float64.((1:classes) .== reshape(indices, 1, size(indices)...))

function reference_norm(x; dims, eps=1e-5, centered=true)
    deviation = centered ? x .- average(x; dims) : x
    return deviation ./ sqrt.(average(deviation .^ 2; dims) .+ eps)
end

"Applies `reduce` to the elements of each window of `x`, which has two dimensions more."
function reference_pool(reduce, x, sizes, window; before=0, stride=window, dilation=1)
    return map(CartesianIndices((sizes..., size(x)[end-1:end]...))) do index
        place, rest = Tuple(index)[1:end-2], Tuple(index)[end-1:end]
        taps = [
            CartesianIndex(@. (place - 1) * stride - before + ($Tuple(tap) - 1) * dilation + 1) for
            tap in CartesianIndices(window)
        ]
        return reduce([x[tap, rest...] for tap in taps if checkbounds(Bool, x, tap, rest...)])
    end
end
