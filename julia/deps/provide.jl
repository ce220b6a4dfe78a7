using TOML: TOML
using TrueAttn: TrueAttn, LibraryError, built_library, library_candidates, open_library

"""
The path of a library that the package in the folder `package` will load, which is built if there is
none. One that an earlier call built, or CMake in the checkout, is brought up to date.
"""
function provide_library(package; manifest=Base.project_file_manifest_path(Base.active_project()))
    candidates, built = library_candidates(package), built_library(package)
    chosen = findfirst(path -> path == built && isfile(path) || loads(path), candidates)
    # A library that was named and does not load is the user's to mend: no other would be used.
    if built in candidates && (isnothing(chosen) || candidates[chosen] == built)
        compile(sources(package, manifest), dirname(built))
    elseif built in candidates && chosen == 1 && !isnothing(Sys.which("cmake"))
        folder = dirname(first(candidates))
        isfile(joinpath(folder, "CMakeCache.txt")) && compile(dirname(package), folder)
    end
    return TrueAttn.Libdl.dlpath(open_library(candidates))
end

function loads(path)
    try
        open_library([path])
        return true
    catch error
        error isa LibraryError || rethrow()
        return false
    end
end

"The checkout that holds the package. `Pkg.add` brings only the package's folder, so then a clone."
function sources(package, manifest)
    checkout = dirname(package)
    isfile(joinpath(checkout, "CMakeLists.txt")) && return checkout
    entries = isnothing(manifest) ? Dict() : get(TOML.parsefile(manifest), "deps", Dict())
    entry = first(get(entries, "TrueAttn", [Dict()]))
    haskey(entry, "repo-url") || throw(LibraryError(
        "$package is neither in a trueattn checkout nor from its repository, so there is nothing " *
        "to build. Set ENV[\"TRUEATTN_LIBRARY\"] to the path of a library"))
    clone = joinpath(package, "deps", "source")
    if !isdir(clone)
        # A clone that was cut short must not pass for a whole one.
        partial = mktempdir(dirname(clone))
        run_tool(`git clone --quiet --no-checkout -- $(entry["repo-url"]) $partial`)
        run_tool(`git -C $partial checkout --quiet $(entry["repo-rev"]) --`)
        mv(partial, clone)
    end
    return clone
end

function compile(source, folder)
    jobs = get(ENV, "CMAKE_BUILD_PARALLEL_LEVEL", Sys.CPU_THREADS)
    run_tool(`cmake -S $source -B $folder`)
    run_tool(`cmake --build $folder --target trueattn --parallel $jobs`)
end

function run_tool(command::Cmd)
    needs = "Building needs CMake 3.24 and a C++20 compiler with OpenMP, such as GCC 12"
    tool = first(command)
    isnothing(Sys.which(tool)) && throw(LibraryError("$tool is not on the PATH. $needs"))
    success(run(ignorestatus(command))) || throw(LibraryError("$command failed; see above. $needs"))
end
