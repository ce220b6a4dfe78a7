# How the Flux example reads its text, which needs no package.

include("../../examples/flux/corpus.jl")

function text_of(bytes)
    path = tempname()
    write(path, bytes)
    return read_text(path)
end

@testset "a text reads the same however it was saved" begin
    text = "Café\n\nnaïve 😀\n"
    units = transcode(UInt16, "\ufeff" * text)
    saved = Any[
        text, "\ufeff" * text, replace(text, '\n' => "\r\n"), replace(text, '\n' => '\r'),
        replace(text, 'é' => "e\u301"), htol.(units), hton.(units),
    ]
    @test all(bytes -> text_of(bytes) == text, saved)
end

@testset "what is not a text is refused" begin
    @test contains(refusal(() -> text_of("one\nCaf\xe9\n")), r"line 2 .*UTF-8")
    @test contains(refusal(() -> text_of(transcode(UInt16, "no mark"))), r"line 1 .*UTF-8")
    @test contains(refusal(() -> text_of("\xff\xfea")), "UTF-8")
    @test contains(refusal(() -> read_text(tempname())), "is not a file")
    @test contains(refusal(() -> Corpus("short"; context=8)), "has 5 characters")
end

@testset "the last tenth is held out" begin
    corpus = Corpus("ba"^45 * "c"^10; context=8)
    @test corpus.alphabet == ['a', 'b', 'c']
    @test corpus.training == repeat([2, 1], 45) && corpus.validation == fill(3, 10)
    @test windows([5, 6, 7, 8], [1, 2], 2) == ([5 6; 6 7], [6 7; 7 8])
end
