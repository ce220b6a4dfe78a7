# What `Pkg.build("TrueAttn")` runs. Its output goes to the log that Pkg names.
using TrueAttn

include("provide.jl")

println("TrueAttn uses ", provide_library(pkgdir(TrueAttn)))
