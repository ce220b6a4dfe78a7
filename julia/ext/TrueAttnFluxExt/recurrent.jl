# A recurrence holds two sums over time: its state, and each weight's gradient. Step by step both
# would be rounded at every term, so the whole sequence runs in Float32 and is rounded once.

const Weight = Matrix{BFloat16}
const Cell = Union{
    Flux.RNNCell{<:Any,Weight},Flux.LSTMCell{Weight},Flux.GRUCell{Weight},Flux.GRUv3Cell{Weight}
}

function Flux.scan(cell::Cell, x, state)
    # The closure leads to Flux's own method, as Zygote cannot follow an `invoke`.
    is_overriding() || return Flux.scan((arguments...) -> cell(arguments...), x, state)
    result = Flux.scan(widened_cell(cell), widened(x), widened(state))
    return is_narrow((x, state)) ? rounded(result) : result
end

widened_cell(c::Flux.RNNCell) = Flux.RNNCell(c.σ, widened((c.Wi, c.Wh, c.bias))...)
widened_cell(c::Flux.LSTMCell) = Flux.LSTMCell(widened((c.Wi, c.Wh, c.bias))...)
widened_cell(c::Flux.GRUCell) = Flux.GRUCell(widened((c.Wi, c.Wh, c.b))...)
widened_cell(c::Flux.GRUv3Cell) = Flux.GRUv3Cell(widened((c.Wi, c.Wh, c.b, c.Wh_h̃))...)

"Whether Flux's own result would be `BFloat16`."
is_narrow(x::AbstractArray) = eltype(x) <: Narrow
is_narrow(xs::Tuple) = all(is_narrow, xs)

@non_differentiable is_narrow(::Any)
