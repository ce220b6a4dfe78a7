# NNlib brings every convolution to these three, in three dimensions: transposed and depthwise ones,
# and all their gradients.

for (name, roles) in (
    :conv! => (:y, :x, :w), :∇conv_data! => (:x, :y, :w), :∇conv_filter! => (:w, :x, :y)
)
    @eval function NNlib.$name(
        out::CPUArray{5}, a::AbstractArray{<:Narrow,5}, b::AbstractArray{<:Narrow,5},
        dims::ConvDims; options...,
    )
        general = Tuple{AbstractArray{BFloat16,5},typeof(a),typeof(b),typeof(dims)}
        is_overriding() || return invoke(NNlib.$name, general, out, a, b, dims; options...)
        check_sizes(NamedTuple{$roles}((out, a, b)), dims)
        return convolve!(NNlib.$name, out, a, b, dims; options...)
    end
end

function convolve!(f!, out, a, b, dims; alpha=1, beta=0, options...)
    scales = (; alpha=Float32(widened(alpha)), beta=Float32(widened(beta)))
    return in_float32!(out, a, b; accumulates=!iszero(scales.beta)) do sums, inputs...
        # On an empty batch NNlib throws, or writes nothing.
        any(isempty, inputs) && return sums .= iszero(scales.beta) ? 0 : scales.beta .* sums
        f!(sums, inputs..., dims; scales..., options...)
    end
end

# NNlib checks each group that it finds, so with too few channels it leaves the others unwritten.
function check_sizes((; x, y, w), dims::ConvDims)
    from, to = NNlib.channels_in(dims), NNlib.channels_out(dims)
    given = (size(x, 4), size(y, 4), size(w, 5))
    given == (from, to, to) || throw(DimensionMismatch(
        "input, output and filters have $given channels; their ConvDims expect $((from, to, to))"))
end
