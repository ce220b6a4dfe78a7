# Finding libtrueattn, and turning its statuses into exceptions.

"""
    LibraryError <: Exception

The C library could not be loaded, or could not do its work: a missing driver, a device fault, a
lack of memory. Bad arguments throw an `ArgumentError` instead.
"""
struct LibraryError <: Exception
    msg::String
end

Base.showerror(io::IO, error::LibraryError) = print(io, "TrueAttn.LibraryError: ", error.msg)

const LIBRARY_FILE = "libtrueattn." * Libdl.dlext
const LIBRARY = Base.Lockable(Ref(C_NULL))

"Where `Pkg.build` puts the library, for the package in the folder `package`."
built_library(package) = joinpath(package, "deps", "build", LIBRARY_FILE)

function library_candidates(package=pkgdir(@__MODULE__))
    chosen = get(ENV, "TRUEATTN_LIBRARY", "")
    isempty(chosen) || return [expanduser(chosen)]
    return [joinpath(dirname(package), "build", LIBRARY_FILE), built_library(package), LIBRARY_FILE]
end

function open_library(candidates)
    reasons = String[]
    for path in candidates
        try
            handle = Libdl.dlopen(path)
            Libdl.dlsym(handle, :trueattn_version)
            return handle
        catch error
            error isa ErrorException || rethrow()
            push!(reasons, "  " * last(split(error.msg, '\n')))
        end
    end
    throw(LibraryError("""
        could not load $LIBRARY_FILE:
        $(join(reasons, '\n'))
        Build it with
          using Pkg; Pkg.build("TrueAttn")
        If it is not among the files above, name it:
          ENV["TRUEATTN_LIBRARY"] = "/path/to/$LIBRARY_FILE\""""))
end

"The library's handle. A failure is not remembered, so the user can mend it and call again."
function library()
    @lock LIBRARY begin
        handle = LIBRARY[]
        handle[] == C_NULL && (handle[] = open_library(library_candidates()))
        return handle[]
    end
end

"""
    library_path() -> String

Load the C library if need be, and return its path. That is the file named by the environment
variable `TRUEATTN_LIBRARY` if it is set; else `build/libtrueattn.so` in the checkout that holds
this package; else the one that `Pkg.build("TrueAttn")` made; else `libtrueattn.so` on the system's
library path.
"""
library_path() = Libdl.dlpath(library())

entry_point(name::Symbol) = Libdl.dlsym(library(), name)

const INVALID_VALUE, INVALID_TYPE = 1, 2

# The message belongs to the thread, so nothing may yield between a call and this check: not even
# the lock in `library`.
function checked(call, name::Symbol)
    pointer, last_error = entry_point(name), entry_point(:trueattn_last_error)
    status = call(pointer)
    status == 0 && return nothing
    message = unsafe_string(@ccall $last_error()::Cstring)
    status in (INVALID_VALUE, INVALID_TYPE) || throw(LibraryError(message))
    throw(ArgumentError(in_julia_order(message)))
end

"Reverses the shapes, such as `(2, 5)` or `(B, T)`, in one of the library's messages."
function in_julia_order(message)
    shape = r"\((?:\d+|[A-Z])(?:, (?:\d+|[A-Z]))+\)"
    reversed(text) = "(" * join(reverse(split(text[2:end-1], ", ")), ", ") * ")"
    return replace(message, shape => reversed)
end
