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
            return TrueAttn.pool_gradient(TrueAttn.primary(:x, x), fields, dy)
        end
    end
end
