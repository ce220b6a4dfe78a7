# Written by scripts/generate-tables from src/formulas/attention/operands.h and include/trueattn/functions.h.

const INPUTS = (;
    q=(; axes="THD", types=:float, presence=:required, derivative=:trained),
    k=(; axes="SGD", types=:like_q, presence=:required, derivative=:trained),
    v=(; axes="SGE", types=:like_q, presence=:required, derivative=:trained),
    bias=(; axes="hts", types=:like_q_or_float32, presence=:optional, derivative=:trained),
    mask=(; axes="hts", types=:bool, presence=:optional, derivative=:none),
    q_offsets=(; axes="", types=:index, presence=:optional, derivative=:none),
    q_positions=(; axes="T", types=:index, presence=:optional, derivative=:none),
    q_lengths=(; axes="", types=:index, presence=:optional, derivative=:none),
    kv_lengths=(; axes="", types=:index, presence=:optional, derivative=:none),
    q_segment_ids=(; axes="T", types=:index, presence=:optional, derivative=:none),
    kv_segment_ids=(; axes="S", types=:index, presence=:optional, derivative=:none),
    sinks=(; axes="h", types=:float, presence=:optional, derivative=:trained),
    q_dropout_words=(; axes="hT2", types=:words, presence=:dropout, derivative=:none),
    kv_dropout_words=(; axes="hS2", types=:words, presence=:dropout, derivative=:none),
    q_starts=(; axes="M", types=:index, presence=:optional, derivative=:none),
    kv_starts=(; axes="M", types=:index, presence=:optional, derivative=:none),
    page_table=(; axes="P", types=:index, presence=:optional, derivative=:none),
    real_tables=(; axes="R", types=:float, presence=:function, derivative=:trained),
    integer_tables=(; axes="I", types=:index, presence=:function, derivative=:none),
    bool_tables=(; axes="F", types=:bool, presence=:function, derivative=:none),
    entry_numbers=(; axes="", types=:index, presence=:function, derivative=:none),
    head_origin=(; axes="", types=:index, presence=:function, derivative=:none),
    key_origin=(; axes="", types=:index, presence=:function, derivative=:none),
    alibi_slopes=(; axes="h", types=:float, presence=:optional, derivative=:trained),
    scales=(; axes="", types=:float, presence=:optional, derivative=:refused),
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
    expressions::Expressions
    constants::Constants
    real_tables::Ptr{Tensor}
    integer_tables::Ptr{Tensor}
    bool_tables::Ptr{Tensor}
    entry_numbers::Ptr{Tensor}
    head_origin::Ptr{Tensor}
    key_origin::Ptr{Tensor}
    scales::Ptr{Tensor}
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
    d_real_tables::Ptr{Tensor}
    d_alibi_slopes::Ptr{Tensor}
end

struct AttentionTangents
    struct_size::Csize_t
    t_out::Ptr{Tensor}
    t_out_residue::Ptr{Tensor}
    t_lse::Ptr{Tensor}
    t_d_out::Ptr{Tensor}
    t_d_lse::Ptr{Tensor}
    t_q::Ptr{Tensor}
    t_k::Ptr{Tensor}
    t_v::Ptr{Tensor}
    t_bias::Ptr{Tensor}
    t_sinks::Ptr{Tensor}
    t_real_tables::Ptr{Tensor}
    t_alibi_slopes::Ptr{Tensor}
end

const OP = (;
    SCORE=1,
    BATCH=2,
    HEAD=3,
    QUERY=4,
    KEY=5,
    INTEGER=6,
    REAL=7,
    ADD=8,
    SUBTRACT=9,
    MULTIPLY=10,
    DIVIDE=11,
    FLOOR_DIVIDE=12,
    FLOOR_REMAINDER=13,
    TRUNC_DIVIDE=14,
    TRUNC_REMAINDER=15,
    POWER=16,
    MINIMUM=17,
    MAXIMUM=18,
    LESS=19,
    LESS_EQUAL=20,
    EQUAL=21,
    NOT_EQUAL=22,
    AND=23,
    OR=24,
    XOR=25,
    SHIFT_LEFT=26,
    SHIFT_RIGHT=27,
    NEGATE=28,
    ABS=29,
    FLOOR=30,
    STOP_GRADIENT=31,
    TO_REAL=32,
    EXP=33,
    EXP2=34,
    EXPM1=35,
    LOG=36,
    LOG2=37,
    LOG1P=38,
    SQRT=39,
    RSQRT=40,
    TANH=41,
    SIGMOID=42,
    ERF=43,
    SIN=44,
    COS=45,
    TO_INTEGER=46,
    WRAP=47,
    WHERE=48,
    INDEX=49,
    LOAD_REAL=50,
    LOAD_INTEGER=51,
    LOAD_BOOL=52,
    RETURN_SCORE=53,
    RETURN_MASK=54,
)
