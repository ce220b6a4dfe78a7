# From score and mask functions to the library's list of expressions.

"The expressions, and what they read. Each sort of table is known by the operation that loads it."
struct Program
    expressions::Vector{Expression}
    constants::Vector{Float64}
    tables::NTuple{3,Vector{Any}}
    places::Dict{Expression,Int}
end

Program() = Program([], [], ([], [], []), Dict())

real_tables(program::Program) = program.tables[1]
reads(program::Program, operation::Int) = any(x -> x.operation == operation, program.expressions)

"Where `x` starts among `items`, which gain it if it is new."
function start_of!(items::Vector, @nospecialize(x))
    start = 0
    for item in items
        item === x && return start
        start += length(item)
    end
    push!(items, x)
    return start
end

"The place of `node`, counted from 0."
function emit!(program::Program, node::Node, emitted::IdDict{Node,Int})
    haskey(emitted, node) && return emitted[node]
    operands = zeros(Int64, 3)
    for (n, x) in enumerate(node.operands)
        operands[n] = x isa Node ? emit!(program, x, emitted) :
                      x isa Int64 ? x :
                      x isa Float64 ? start_of!(program.constants, x) :
                      start_of!(program.tables[node.operation-OP.LOAD_REAL+1], x)
    end
    expression = Expression(node.operation, (operands[1], operands[2], operands[3]))
    return emitted[node] = get!(program.places, expression) do
        length(program.expressions) < MAX_EXPRESSIONS || refuse_length()
        return length(push!(program.expressions, expression)) - 1
    end
end

"Calls `f` on stand-ins. Julia's own errors would not say what is wrong with them."
Base.@nospecializeinfer function traced_call(name::Symbol, @nospecialize(f), leading::Vector{Any})
    indices = [Traced{Int}(Node(x)) + 1 for x in (OP.BATCH, OP.HEAD, OP.QUERY, OP.KEY)]
    signature = isempty(leading) ? "(b, h, i, j)" : "(score, b, h, i, j)"
    applicable(f, leading..., indices...) || throw(ArgumentError(
        "$name is a $(nameof(typeof(f))); expected a function of $signature that takes any `Real`"))
    result = try
        f(leading..., indices...)
    catch error
        explain(name, error)
        rethrow()
    end
    result isa Real ||
        throw(ArgumentError("$name returns a $(typeof(result)); expected one number"))
    return lift(result)
end

function explain(name::Symbol, @nospecialize(error))
    if error isa TypeError && error.got isa Traced{Bool} && error.expected === Bool
        throw(ArgumentError("$name, or a function that it calls, uses a traced value in `if`, " *
                            "`&&`, `||`, `?:` or `a < b < c`; expected `ifelse`, `&` or `|`"))
    elseif error isa TypeError && error.got isa Traced
        throw(ArgumentError("$name, or a function that it calls, declares a traced value to be " *
                            "of type $(error.expected); expected `Real`, or no declaration"))
    elseif error isa MethodError && error.args isa Tuple && any(x -> x isa Traced, error.args)
        throw(ArgumentError("$name calls `$(error.f)` with a traced value; expected only the " *
                            "operations that docs/julia.md lists, or a table computed beforehand"))
    end
end

Base.@nospecializeinfer function score_program(@nospecialize(score_mod))
    score = traced_call(:score_mod, score_mod, Any[TracedFloat(Node(OP.SCORE))])
    program = Program()
    emit!(program, Node(OP.RETURN_SCORE, score.node), IdDict{Node,Int}())
    return program
end

Base.@nospecializeinfer function add_mask!(program::Program, @nospecialize(mask_mod))
    mask = traced_call(:mask_mod, mask_mod, Any[])
    mask isa Traced{Bool} ||
        throw(ArgumentError("mask_mod returns a value of type $(kind(mask)); expected Bool"))
    emit!(program, Node(OP.RETURN_MASK, mask.node), IdDict{Node,Int}())
    return program
end
