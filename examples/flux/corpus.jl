using Unicode: Unicode

"Reads UTF-8, or UTF-16 with a byte order mark, into a string whose lines end in `\\n`."
function read_text(path)
    ispath(path) && !isdir(path) || throw(ArgumentError("$path is not a file"))
    text = replace(chopprefix(decode(read(path)), "\ufeff"), "\r\n" => '\n', '\r' => '\n')
    bad = findfirst(c -> !isvalid(c) || c == '\0', text)
    if !isnothing(bad)
        line = 1 + count(==('\n'), text[1:bad])
        throw(ArgumentError("line $line of $path is not plain UTF-8 text; save the file as UTF-8"))
    end
    return Unicode.normalize(text, :NFC)
end

function decode(bytes)
    mark = iseven(length(bytes)) ? first(bytes, 2) : nothing
    mark == [0xff, 0xfe] && return transcode(String, ltoh.(reinterpret(UInt16, bytes)))
    mark == [0xfe, 0xff] && return transcode(String, ntoh.(reinterpret(UInt16, bytes)))
    return String(bytes)
end

"A text as indices into its alphabet, with the last tenth held out for validation."
struct Corpus
    alphabet::Vector{Char}
    training::Vector{Int}
    validation::Vector{Int}
end

function Corpus(text::AbstractString; context)
    least = 10 * (context + 1)
    length(text) >= least ||
        throw(ArgumentError("the text has $(length(text)) characters; expected at least $least"))
    alphabet = sort(unique(text))
    tokens = [searchsortedfirst(alphabet, character) for character in text]
    boundary = length(tokens) - length(tokens) ÷ 10
    return Corpus(alphabet, tokens[1:boundary], tokens[boundary+1:end])
end

"One column of `context` tokens for each of `starts`, and the tokens that follow them."
function windows(tokens, starts, context)
    places = (0:context-1) .+ starts'
    return tokens[places], tokens[places.+1]
end
