# The structs and constants of include/trueattn/. Field order must match the headers.

struct Device
    type::Int32
    id::Int32
end

const CPU = Device(1, 0)
cuda_device(id) = Device(2, id)

struct DType
    code::UInt8
    bits::UInt8
    lanes::UInt16
end

const TYPE_CODES = IdDict{Type,UInt8}(
    Int32 => 0, Int64 => 0, UInt32 => 1, UInt64 => 1,
    Float16 => 2, Float32 => 2, Float64 => 2, BFloat16 => 4, Bool => 6,
)

struct Tensor
    data::UInt
    device::Device
    ndim::Int32
    dtype::DType
    shape::Ptr{Int64}
    strides::Ptr{Int64}
    byte_offset::UInt64
end

struct Context
    struct_size::Csize_t
    workspace::UInt
    workspace_bytes::Csize_t
    stream::UInt
    threads::Int64
    flags::UInt64
end

const CAUSAL = 1
const HAS_SCALE = 2
const HAS_SOFTCAP = 4
const HAS_WINDOW_LEFT = 8
const HAS_WINDOW_RIGHT = 16
const HAS_Q_OFFSET = 32
const ROW_INVARIANT = 64

struct Expression
    operation::Int64
    operands::NTuple{3,Int64}
end

struct Expressions
    items::Ptr{Expression}
    count::Int64
end

struct Constants
    items::Ptr{Float64}
    count::Int64
end

struct DropoutArguments
    struct_size::Csize_t
    q_words::Ptr{Tensor}
    kv_words::Ptr{Tensor}
    seeds::Ptr{Tensor}
    origins::Ptr{Tensor}
    seed::UInt64
    origin::NTuple{4,Int64}
    mapped_axes::Int64
    q_starts::Ptr{Tensor}
    kv_starts::Ptr{Tensor}
end

const FORWARD, BACKWARD = Cint(0), Cint(1)
const ROW_STATS = 4

const SOFTMAX_LOG = 1
const SOFTMAX_SHARE_INFINITY = 2

struct SoftmaxArguments
    struct_size::Csize_t
    x::Ptr{Tensor}
    y::Ptr{Tensor}
    d_y::Ptr{Tensor}
    d_x::Ptr{Tensor}
    axes::UInt64
    flags::UInt64
end

const REDUCE_MEAN, REDUCE_SUM, REDUCE_NONE = 0, 1, 2
const HAS_IGNORE_INDEX = 1

struct CrossEntropyArguments
    struct_size::Csize_t
    logits::Ptr{Tensor}
    indices::Ptr{Tensor}
    targets::Ptr{Tensor}
    class_weights::Ptr{Tensor}
    loss::Ptr{Tensor}
    row_stats::Ptr{Tensor}
    d_loss::Ptr{Tensor}
    d_logits::Ptr{Tensor}
    d_targets::Ptr{Tensor}
    axes::UInt64
    flags::UInt64
    reduction::Int64
    first_index::Int64
    ignore_index::Int64
    label_smoothing::Float64
end

const RELU, SIGMOID, TANH, ELU, SILU, GELU, GELU_TANH = 1:7

struct ActivationArguments
    struct_size::Csize_t
    x::Ptr{Tensor}
    y::Ptr{Tensor}
    d_y::Ptr{Tensor}
    d_x::Ptr{Tensor}
    kind::Int64
    alpha::Float64
end

const POOL_MAX, POOL_MEAN = 1, 2
const POOL_CEIL = 1
const POOL_EXCLUDE_PADDING = 2

struct PoolArguments
    struct_size::Csize_t
    x::Ptr{Tensor}
    y::Ptr{Tensor}
    indices::Ptr{Tensor}
    d_y::Ptr{Tensor}
    d_x::Ptr{Tensor}
    kind::Int64
    flags::UInt64
    rank::Int64
    window::NTuple{3,Int64}
    stride::NTuple{3,Int64}
    dilation::NTuple{3,Int64}
    padding_before::NTuple{3,Int64}
    padding_after::NTuple{3,Int64}
    divisor::Int64
end

const NORM_LAYER, NORM_RMS, NORM_BATCH = 1, 2, 3
const NORM_USE_RUNNING = 1

struct NormArguments
    struct_size::Csize_t
    x::Ptr{Tensor}
    weight::Ptr{Tensor}
    bias::Ptr{Tensor}
    running_mean::Ptr{Tensor}
    running_variance::Ptr{Tensor}
    y::Ptr{Tensor}
    row_stats::Ptr{Tensor}
    d_y::Ptr{Tensor}
    d_x::Ptr{Tensor}
    d_weight::Ptr{Tensor}
    d_bias::Ptr{Tensor}
    kind::Int64
    axes::UInt64
    flags::UInt64
    epsilon::Float64
    momentum::Float64
end

struct LinearArguments
    struct_size::Csize_t
    x::Ptr{Tensor}
    weight::Ptr{Tensor}
    bias::Ptr{Tensor}
    y::Ptr{Tensor}
    d_y::Ptr{Tensor}
    d_x::Ptr{Tensor}
    d_weight::Ptr{Tensor}
    d_bias::Ptr{Tensor}
end
