"""
    logitcrossentropy(logits, targets; dims=1, reduction=:mean, options...)

The cross-entropy of `logits` over the class dimensions `dims`, in one pass that stores no
probabilities. `targets` is either

  - dense, with the size of `logits`: any real numbers, which need not sum to 1; or
  - class indices, counted from 1, with the size of `logits` less its class dimension.

`reduction` is `:mean`, `:sum`, or `:none` for an array with the loss of each row. The loss
has the type of `logits`, unless dense targets of another float type widen it to `Float32`.

| Option | Default | Meaning |
|:--|:--|:--|
| `ignore_index` | `nothing` | Rows with this index have no loss, and `:mean` does not count them. |
| `label_smoothing` | `0` | The share of each target that is spread over all classes. |
| `class_weights` | `nothing` | A factor for each class. |
| `targets_gradient` | `true` | `false` spares the gradient of constant dense targets. |
"""
function logitcrossentropy(logits, targets; options...)
    return evaluate(logitcrossentropy, (logits, targets), values(options))
end

function reduction_code(reduction)
    reduction === :mean && return REDUCE_MEAN
    reduction === :sum && return REDUCE_SUM
    reduction === :none && return REDUCE_NONE
    throw(ArgumentError("reduction is $(repr(reduction)); expected :mean, :sum or :none"))
end

function target_fields(logits::AbstractArray, targets::AbstractArray{T}) where {T}
    if ndims(targets) < ndims(logits) && T <: Integer
        return (; indices=integers(logits, targets), targets=nothing)
    end
    stored = T <: Union{Float,Bool} || !(T <: Real) ? T : sum_type(eltype(logits))
    return (; indices=nothing, targets=strided(logits, targets, stored))
end

function target_fields(logits::AbstractArray, index::Integer)
    return (; indices=integers(logits, index), targets=nothing)
end

# With `nothing` for the default reduction, the compiler can tell that the loss is a number.
function forward(
    ::typeof(logitcrossentropy), keep::Bool, input::AbstractArray,
    targets::Union{AbstractArray,Integer};
    dims=1, reduction=nothing, ignore_index::Optional{Integer}=nothing, label_smoothing::Real=0,
    class_weights::Optional{AbstractArray}=nothing, targets_gradient::Bool=true,
)
    logits = primary(:logits, input)
    T, has_float_targets = eltype(logits), eltype(targets) <: Float
    classes = selected_dims(logits, dims)
    rows = row_sizes(logits, classes)
    loss_type = has_float_targets && eltype(targets) !== T ? sum_type(T) : T
    loss = allocate(logits, loss_type, reduction === :none ? rows : ())
    fields = (;
        logits, target_fields(logits, targets)..., loss, ignore_index, label_smoothing,
        class_weights=strided(logits, class_weights),
        row_stats=keep ? allocate(logits, sum_type(T), (ROW_STATS, rows...)) : nothing,
        axes=axis_bits(logits, classes), flags=HAS_IGNORE_INDEX * !isnothing(ignore_index),
        reduction=reduction_code(something(reduction, :mean)), first_index=1,
    )
    launch(:trueattn_cross_entropy, logits, pack(CrossEntropyArguments, fields), FORWARD)

    function pullback(dy)
        d_logits = allocate(logits)
        d_targets = has_float_targets && targets_gradient ? allocate(fields.targets) : nothing
        backward = (; fields..., d_loss=loss_cotangent(loss, dy), d_logits, d_targets)
        launch(:trueattn_cross_entropy, logits, pack(CrossEntropyArguments, backward), BACKWARD)
        return (; logits=d_logits, targets=d_targets)
    end
    # `Array` reads a device's number back, where indexing it would be refused.
    return (reduction === :none ? loss : Array(loss)[]), pullback
end

loss_cotangent(loss::AbstractArray, dy) = cotangent(loss, dy)

function loss_cotangent(loss::AbstractArray{T}, dy::Real) where {T}
    return fill!(allocate(loss, dy isa T ? T : sum_type(T), size(loss)), dy)
end
