# With cuDNN loaded, NNlib has softmax methods for two `CuArray`s of one type, which are neither
# more nor less specific than those of TrueAttnNNlibExt. These settle the matter.
module TrueAttnNNlibCUDAExt

using CUDA: CuArray
using NNlib: NNlib
using TrueAttn: TrueAttn, is_overriding

const AnyElementType = Tuple{A,A} where {A<:CuArray}

for name in (:softmax, :logsoftmax)
    ours, theirs! = getglobal(TrueAttn, name), :(NNlib.$(Symbol(name, :!)))
    @eval function $theirs!(out::A, x::A; dims=1) where {A<:CuArray{Core.BFloat16}}
        is_overriding() || return invoke($theirs!, AnyElementType, out, x; dims)
        return TrueAttn.softmax_into!($ours, out, x, dims)
    end
end

end
