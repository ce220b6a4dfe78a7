for name in (:softmax, :logsoftmax)
    ours, theirs, theirs! = getglobal(TrueAttn, name), :(NNlib.$name), :(NNlib.$(Symbol(name, :!)))
    # NNlib dropped the suffix from the gradients' names after version 0.9.36.
    is_renamed = hasmethod(getglobal(NNlib, Symbol(:∇, name)), NTuple{2,AbstractArray})
    gradient = :(NNlib.$(Symbol(:∇, name, is_renamed ? "" : "_data")))
    @eval begin
        function $theirs!(out::Input, x::Union{Input,CPUTransposed}; dims=1)
            takes(x) && TrueAttn.is_strided(out) &&
                return TrueAttn.softmax_into!($ours, out, x, dims)
            invoke($theirs!, NTuple{2,AbstractArray}, untyped(out), untyped(x); dims)
            return out
        end

        function $gradient(dy::Input, y::Input; dims=1)
            takes(y) || return invoke($gradient, NTuple{2,AbstractArray}, dy, y; dims)
            return TrueAttn.softmax_gradient($ours, dims, dy, (; y=TrueAttn.primary(:y, y)))
        end

        # Our rule starts from `x`, where NNlib's starts from the rounded result.
        function ChainRulesCore.rrule(f::typeof($theirs), x::Union{Input,CPUTransposed}; dims=1)
            takes(x) || return invoke(rrule, Tuple{typeof(f),AbstractArray}, f, x; dims)
            return rrule($ours, x; dims)
        end
    end
end
