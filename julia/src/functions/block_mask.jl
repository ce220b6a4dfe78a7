# A mask function with the classes of its tiles, which attention itself finds.

const HIDDEN, PARTIAL, FULL = Int32(0), Int32(1), Int32(2)
const TILE = 128
const ROWS_AT_ONCE = 2^22

"A mask function that asks `mask_mod` only in partial tiles and beyond its sizes."
struct BlockMask <: Function
    mask_mod::Any
    kinds::AbstractArray{Int32,4}  # By tile of keys, tile of queries, head and batch entry.
    batch::Optional{Int}  # `nothing` where one table serves all.
    heads::Optional{Int}
    q_len::Int
    kv_len::Int
end

function (mask::BlockMask)(b, h, i, j)
    (; mask_mod, kinds, batch, heads, q_len, kv_len) = mask
    known = (1 <= i) & (i <= q_len) & (1 <= j) & (j <= kv_len)
    known &= (isnothing(batch) || b <= batch) & (isnothing(heads) || h <= heads)
    known === false && return mask_mod(b, h, i, j)
    tile(x) = fld(x - 1, TILE) + 1
    kind = kinds[tile(j), tile(i), isnothing(heads) ? 1 : h, isnothing(batch) ? 1 : b]
    return (known & (kind == FULL)) | ((!known | (kind != HIDDEN)) & mask_mod(b, h, i, j))
end

"""
    block_mask(mask_mod, batch, heads, q_len, kv_len; like=Float32[])

A mask function that gives what `mask_mod` gives, and knows which tiles of 128 by 128 pairs are
wholly hidden or wholly visible. Pass it to [`attention`](@ref) as `mask_mod`, so that layers and
steps share the work of finding them.

`batch` or `heads` may be `nothing` if `mask_mod` does not depend on it. The tiles are found and
kept on the device of the array `like`. Make a new block mask when what `mask_mod` captures changes.
"""
function block_mask(
    @nospecialize(mask_mod), batch::Optional{Integer}, heads::Optional{Integer}, q_len::Integer,
    kv_len::Integer; like::AbstractArray=Float32[],
)
    for (name, size) in pairs((; batch, heads, q_len, kv_len))
        isnothing(size) || size >= 0 || throw(ArgumentError("$name is $size; expected 0 or more"))
    end
    program = add_mask!(Program(), mask_mod)
    function size_if_read(name, size, operation)
        reads(program, operation) || return nothing
        isnothing(size) || return Int(size)
        throw(ArgumentError("$name is nothing; expected a number, since mask_mod depends on it"))
    end
    batch, heads = size_if_read(:batch, batch, OP.BATCH), size_if_read(:heads, heads, OP.HEAD)
    sizes = (cld(kv_len, TILE), cld(q_len, TILE), something(heads, 1), something(batch, 1))
    kinds = Array{Int32,4}(undef, sizes)
    isempty(kinds) || classify!(kinds, like, mask_mod, Int(q_len), Int(kv_len))
    on_device = copyto!(allocate(like, Int32, size(kinds)), kinds)
    return BlockMask(mask_mod, on_device, batch, heads, q_len, kv_len)
end

"`mask_mod` for a call in which each tile of keys is a batch entry."
struct InTile <: Function
    mask_mod::Any
    columns::Int
end

function ((; mask_mod, columns)::InTile)(entry, h, i, j)
    return mask_mod(fld(entry - 1, columns) + 1, h, i, mod(entry - 1, columns) * TILE + j)
end

# With scores of 0, a row's LSE is the log of how many keys it sees.
function classify!(kinds, like, @nospecialize(mask_mod), q_len::Int, kv_len::Int)
    columns, rows, heads, batch = size(kinds)
    keys = [min(kv_len - (column - 1) * TILE, TILE) for column in 1:columns]
    kv_lengths = copyto!(allocate(like, Int, size(keys)), keys)
    zeros_of(dims...) = fill!(allocate(like, Float32, dims), 0)
    k = zeros_of(1, 1, TILE)
    step = max(ROWS_AT_ONCE ÷ (batch * heads * columns * TILE), 1)
    for part in Iterators.partition(1:rows, step)
        q_offset = (first(part) - 1) * TILE
        queries = min(length(part) * TILE, q_len - q_offset)
        _, on_device = attention(
            zeros_of(1, heads, queries, columns, batch), k, k; mask_mod=InTile(mask_mod, columns),
            q_offset, kv_lengths, return_lse=true,
        )
        lse = Array(on_device)::Array{Float32,4}
        for b in 1:batch, column in 1:columns, h in 1:heads, (n, row) in enumerate(part)
            # A NaN, from an index out of range, makes the tile partial.
            least, most = extrema(view(lse, (n-1)*TILE+1:min(n * TILE, queries), h, column, b))
            kinds[column, row, h, b] =
                most == -Inf ? HIDDEN : exp(least) > keys[column] - 0.5 ? FULL : PARTIAL
        end
    end
end
