@testset "strided arrays are read where they lie" begin
    base = random(Float32, 12, 6, 4)
    views = Any[
        base,
        view(base, 3:8, 2, :),
        view(base, 12:-2:1, :, 4:-1:2),
        PermutedDimsArray(base, (3, 1, 2)),
        view(PermutedDimsArray(base, (3, 1, 2)), 2:3, 2:7, 5),
        view(base, :, 2:5, 3)',
        reshape(view(base, 5:12, :, :), 4, 2, 6, 4),
        reinterpret(Float32, reinterpret(UInt32, base)[:, :, 2]),
    ]
    for x in views
        @test TrueAttn.primary(:x, x) === x
        @test unsafe_load(Ptr{Float32}(TrueAttn.address(x))) == first(x)
        @test TrueAttn.relu(x) == max.(0, Array(x))
    end
end

@testset "other arrays are copied" begin
    base = random(Float32, 6, 4)
    for x in Any[view(base, [3, 1], :), reshape(view(base, 1:3, :), 12), -1.0f0:2.0f0]
        @test !TrueAttn.is_strided(x)
        @test TrueAttn.relu(x) == max.(0, x)
    end
    @test TrueAttn.strided(base, trues(2, 3)) isa Matrix{Bool}
    @test TrueAttn.integers(base, UInt8[1, 2]) isa Vector{Int64}
end

@testset "a large input is not copied" begin
    x = view(zeros(Float32, 512, 512), 1:2:512, :)
    TrueAttn.softmax(x)
    @test @allocated(TrueAttn.softmax(x)) < 1.5 * 4length(x)
end
