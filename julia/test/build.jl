# What `Pkg.build` runs, on a project of one C function in the place of the library's sources.

include("../deps/provide.jl")

"A checkout whose library is compiled from `code`, and the package's folder in it."
function checkout(code="int trueattn_version(void) { return 0; }")
    root = mktempdir()
    write(joinpath(root, "library.c"), code)
    write(joinpath(root, "CMakeLists.txt"), """
        cmake_minimum_required(VERSION 3.24)
        project(trueattn C)
        add_library(trueattn SHARED library.c)
        set_target_properties(trueattn PROPERTIES NO_SONAME ON)
        """)
    return root, dirname(mkpath(joinpath(root, "julia", "deps")))
end

function provide(package; manifest=nothing, named=nothing, path=ENV["PATH"])
    withenv("TRUEATTN_LIBRARY" => named, "PATH" => path) do
        redirect_stdio(() -> provide_library(package; manifest); stdout=devnull, stderr=devnull)
    end
end

@testset "a library that is there is found, with no tools" begin
    root, package = checkout()
    library = TrueAttn.library_path()
    @test provide(package; named=library, path="") == library
    @test_throws "absent.so" provide(package; named="/absent.so")
    symlink(dirname(library), joinpath(root, "build"))
    basename(library) == "libtrueattn.so" && @test samefile(provide(package; path=""), library)
    @test isempty(readdir(joinpath(package, "deps")))
end

if loads(TrueAttn.LIBRARY_FILE)
    skip("build", "a library on the system's path would be found instead")
else
    @testset "a missing library is built, and later brought up to date" begin
        root, package = checkout()
        @test_throws "cmake is not on the PATH" provide(package; path="")
        @test provide(package) == built_library(package)
        write(joinpath(root, "library.c"), "not C")
        @test_throws ["cmake --build", "failed"] provide(package)
    end

    @testset "so is the checkout's own build" begin
        root, package = checkout()
        redirect_stdout(() -> compile(root, joinpath(root, "build")), devnull)
        write(joinpath(root, "library.c"), "not C")
        @test_throws ["cmake --build", "failed"] provide(package)
    end

    @testset "a package that came without the sources clones them" begin
        root, _ = checkout()
        git(words) = run(`git -C $root -c user.name=test -c user.email=test@example.invalid $words`)
        foreach(git, (`init --quiet`, `add .`, `commit --quiet --no-gpg-sign -m first`, `tag one`))
        foreach(git, (`rm --quiet library.c`, `commit --quiet --no-gpg-sign -m second`))
        package, manifest = dirname(mkpath(joinpath(mktempdir(), "TrueAttn", "deps"))), tempname()
        @test_throws "nothing to build" provide(package)
        write(manifest, "[[deps.TrueAttn]]\nrepo-url = '$root'\nrepo-rev = 'one'\n")
        @test provide(package; manifest) == built_library(package)
    end
end
