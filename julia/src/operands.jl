# Written by scripts/generate-tables from src/formulas/attention/operands.h.

const INPUTS = (;
    q=(; types=:float, presence=:required, derivative=:trained),
    k=(; types=:like_q, presence=:required, derivative=:trained),
    v=(; types=:like_q, presence=:required, derivative=:trained),
    bias=(; types=:like_q_or_float32, presence=:optional, derivative=:trained),
    mask=(; types=:bool, presence=:optional, derivative=:none),
    q_offsets=(; types=:index, presence=:optional, derivative=:none),
    q_positions=(; types=:index, presence=:optional, derivative=:none),
    q_lengths=(; types=:index, presence=:optional, derivative=:none),
    kv_lengths=(; types=:index, presence=:optional, derivative=:none),
    q_segment_ids=(; types=:index, presence=:optional, derivative=:none),
    kv_segment_ids=(; types=:index, presence=:optional, derivative=:none),
    alibi_slopes=(; types=:float, presence=:optional, derivative=:refused),
    sinks=(; types=:float, presence=:optional, derivative=:trained),
    q_dropout_words=(; types=:words, presence=:dropout, derivative=:none),
    kv_dropout_words=(; types=:words, presence=:dropout, derivative=:none),
    q_starts=(; types=:index, presence=:optional, derivative=:none),
    kv_starts=(; types=:index, presence=:optional, derivative=:none),
    page_table=(; types=:index, presence=:optional, derivative=:none),
)

struct AttentionInputs
    struct_size::Csize_t
    q::Ptr{Tensor}
    k::Ptr{Tensor}
    v::Ptr{Tensor}
    bias::Ptr{Tensor}
    mask::Ptr{Tensor}
    q_offsets::Ptr{Tensor}
    q_positions::Ptr{Tensor}
    q_lengths::Ptr{Tensor}
    kv_lengths::Ptr{Tensor}
    q_segment_ids::Ptr{Tensor}
    kv_segment_ids::Ptr{Tensor}
    alibi_slopes::Ptr{Tensor}
    sinks::Ptr{Tensor}
    q_dropout_words::Ptr{Tensor}
    kv_dropout_words::Ptr{Tensor}
    flags::UInt64
    q_offset::Int64
    window_left::Int64
    window_right::Int64
    scale::Float64
    softcap::Float64
    dropout::Float64
    q_starts::Ptr{Tensor}
    kv_starts::Ptr{Tensor}
    page_table::Ptr{Tensor}
end

struct AttentionOutputs
    struct_size::Csize_t
    out::Ptr{Tensor}
    out_residue::Ptr{Tensor}
    lse::Ptr{Tensor}
    row_stats::Ptr{Tensor}
end

struct AttentionGradients
    struct_size::Csize_t
    d_out::Ptr{Tensor}
    d_lse::Ptr{Tensor}
    d_q::Ptr{Tensor}
    d_k::Ptr{Tensor}
    d_v::Ptr{Tensor}
    d_bias::Ptr{Tensor}
    d_sinks::Ptr{Tensor}
end
