module TrueAttnCUDAExt

using CUDA: CUDA, CuArray
using TrueAttn: TrueAttn

TrueAttn.is_strided(::CuArray) = true

# Those for any array would be ambiguous with CUDA.jl's own `getindex`.
TrueAttn.@traced_getindex CuArray

# As in CUDA.jl, work goes to the task's device and stream. Taking an array's pointer makes CUDA.jl
# wait for any other stream that used it last.
function TrueAttn.device(x::CuArray)
    current = CUDA.deviceid(CUDA.device())
    owner = !isempty(x) && CUDA.is_device(x) ? CUDA.deviceid(CUDA.device(x)) : current
    owner == current || throw(ArgumentError(
        "an array is on GPU $owner; expected the task's GPU, $current. Call CUDA.device!($owner)"))
    return TrueAttn.cuda_device(current)
end

TrueAttn.stream(::CuArray) = UInt(CUDA.stream().handle)

# Freeing is ordered on the stream, after the kernels that use the workspace.
TrueAttn.release(workspace::CuArray) = CUDA.unsafe_free!(workspace)

end
