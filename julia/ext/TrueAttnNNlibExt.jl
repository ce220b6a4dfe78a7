# Each method here hands its call back to NNlib's general one until `override_nnlib` is called.
module TrueAttnNNlibExt

using ChainRulesCore: ChainRulesCore, rrule
using NNlib: NNlib, PoolDims
using TrueAttn: TrueAttn, OVERRIDES_NNLIB

const Input{N} = StridedArray{Core.BFloat16,N}

takes(arrays...) = OVERRIDES_NNLIB[] && all(TrueAttn.is_strided, arrays)

for name in (:softmax, :logsoftmax)
    ours, theirs, theirs! = getglobal(TrueAttn, name), :(NNlib.$name), :(NNlib.$(Symbol(name, :!)))
    # NNlib dropped the suffix from the gradients' names after version 0.9.36.
    is_renamed = hasmethod(getglobal(NNlib, Symbol(:∇, name)), NTuple{2,AbstractArray})
    gradient = :(NNlib.$(Symbol(:∇, name, is_renamed ? "" : "_data")))
    @eval begin
        function $theirs!(out::Input, x::Input; dims=1)
            takes(out, x) || return invoke($theirs!, NTuple{2,AbstractArray}, out, x; dims)
            return TrueAttn.softmax_into!($ours, out, x, dims)
        end

        function $gradient(dy::Input, y::Input; dims=1)
            takes(y) || return invoke($gradient, NTuple{2,AbstractArray}, dy, y; dims)
            return TrueAttn.softmax_gradient($ours, dims, dy, (; y))
        end

        # Our rule starts from `x`, where NNlib's starts from the rounded result.
        function ChainRulesCore.rrule(f::typeof($theirs), x::Input; dims=1)
            takes(x) || return invoke(rrule, Tuple{typeof(f),AbstractArray}, f, x; dims)
            return rrule($ours, x; dims)
        end
    end
end

function window_options(x, dims::PoolDims)
    expected = (NNlib.input_size(dims)..., NNlib.channels_in(dims), size(x, ndims(x)))
    size(x) == expected ||
        throw(DimensionMismatch("x has size $(size(x)); its PoolDims expect $expected"))
    return (; pad=NNlib.padding(dims), stride=NNlib.stride(dims), dilation=NNlib.dilation(dims))
end

# NNlib's own rule calls these, and loses nothing on the way.
for name in (:maxpool, :meanpool)
    ours = getglobal(TrueAttn, name)
    theirs, gradient = :(NNlib.$name), :(NNlib.$(Symbol(:∇, name)))
    @eval begin
        function $theirs(x::Input{N}, dims::PoolDims; options...) where {N}
            general = Tuple{AbstractArray{<:Any,N},PoolDims}
            takes(x) || return invoke($theirs, general, x, dims; options...)
            return $ours(x, NNlib.kernel_size(dims); window_options(x, dims)..., options...)
        end

        function $gradient(
            dy::AbstractArray{<:Real,N}, y::Input{N}, x::Input{N}, dims::PoolDims; options...
        ) where {N}
            general = Tuple{ntuple(Returns(AbstractArray{<:Any,N}), 3)...,PoolDims}
            takes(x) || return invoke($gradient, general, dy, y, x, dims; options...)
            window = NNlib.kernel_size(dims)
            fields = TrueAttn.pool_fields($ours, window; window_options(x, dims)..., options...)
            return TrueAttn.pool_gradient(x, fields, dy)
        end
    end
end

end
