@testset "the library is found" begin
    @test isfile(TrueAttn.library_path())
    version = unsafe_string(@ccall $(TrueAttn.entry_point(:trueattn_version))()::Cstring)
    @test VersionNumber(version) == pkgversion(TrueAttn)

    candidates(chosen) = withenv(TrueAttn.library_candidates, "TRUEATTN_LIBRARY" => chosen)
    @test candidates("/some/where.so") == ["/some/where.so"]
    in_checkout = normpath(@__DIR__, "..", "..", "build", "libtrueattn.so")
    built = normpath(@__DIR__, "..", "deps", "build", "libtrueattn.so")
    @test candidates(nothing) == candidates("") == [in_checkout, built, "libtrueattn.so"]
end

@testset "a library that does not load is explained" begin
    absent = joinpath(mktempdir(), "libtrueattn.so")
    @test_throws TrueAttn.LibraryError TrueAttn.open_library([absent])
    @test_throws [absent, "Pkg.build", "TRUEATTN_LIBRARY"] TrueAttn.open_library([absent])
    @test_throws "trueattn_version" TrueAttn.open_library(["libm.so.6"])
    @test TrueAttn.open_library([absent, TrueAttn.library_path()]) == TrueAttn.library()
end

@testset "the structs have the headers' fields, in order" begin
    folder = normpath(@__DIR__, "..", "..", "include", "trueattn")
    headers = join(read(file, String) for file in readdir(folder; join=true))
    code = replace(headers, r"/\*.*?\*/"s => "")
    for (name, body) in eachmatch(r"typedef struct trueattn_(\w+) \{(.*?)\}"s, code)
        S = getglobal(TrueAttn, name == "dtype" ? :DType : Symbol(titlecase.(split(name, '_'))...))
        fields = [Symbol(field) for (field,) in eachmatch(r"(\w+)(?:\[\d\])?;", body)]
        @test collect(fieldnames(S)) == fields
    end
end

@testset "messages list sizes in Julia's order" begin
    @test TrueAttn.in_julia_order("k has shape (2, 5, 3); expected (B, S, 2) in [0, 1)") ==
          "k has shape (3, 5, 2); expected (2, S, B) in [0, 1)"
end

@testset "every public name is documented" begin
    @test isempty(Docs.undocumented_names(TrueAttn))
    @test isempty(detect_ambiguities(TrueAttn))
end
