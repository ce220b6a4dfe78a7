using TrueAttn: logitcrossentropy

@testset "dense targets" begin
    x, y = random(5, 3, 4), random(5, 3, 4)
    test_layer(logitcrossentropy, average ∘ reference_losses, (x, y); types=NARROW)
    by_rows(x, y) = dropdims(reference_losses(x, y; dims=2); dims=2)
    test_layer(logitcrossentropy, by_rows, (x, y); dims=2, reduction=:none)
    for counts in (y .> 0, round.(Int, y))
        total(x) = sum(reference_losses(x, counts))
        test_layer(logitcrossentropy, total, (x,), counts; reduction=:sum)
    end
    @test @inferred(logitcrossentropy([0, -Inf], [1.0, 0.0])) == 0
    @test logitcrossentropy(narrow(BFloat16, x), Float32.(y)) isa Float32
    @test isnothing(vjp(logitcrossentropy, x, y; targets_gradient=false)[2](1).targets)
end

@testset "class indices" begin
    x, indices, class_weights = random(5, 3, 2), [1 5; 2 2; 4 3], rand(RNG, 5)
    targets = onehot(indices, 5)
    test_layer(
        logitcrossentropy, x -> average(reference_losses(x, targets)), (x,), indices; types=(BFloat16,)
    )
    smoothed = (0.8targets .+ 0.2 / 5) .* reshape(indices .!= 2, 1, 3, 2)
    test_layer(
        logitcrossentropy, x -> sum(reference_losses(x, smoothed)) / 4, (x,), UInt8.(indices);
        ignore_index=2, label_smoothing=0.2,
    )
    test_layer(
        logitcrossentropy, x -> sum(reference_losses(x, targets .* class_weights)), (x,), indices;
        class_weights, reduction=:sum,
    )
    @test logitcrossentropy(x[:, 1, 1], 5) ≈ -reference_logsoftmax(x)[5, 1, 1]
end

@testset "bad arguments" begin
    x = random(5, 2)
    @test contains(refusal(() -> logitcrossentropy(x, [1, 0])), "0")
    @test contains(refusal(() -> logitcrossentropy(x, [1, 6])), "6")
    @test contains(refusal(() -> logitcrossentropy(x, random(2, 5))), "has shape (2, 5)")
    @test contains(refusal(() -> logitcrossentropy(x, x; reduction=:max)), "reduction is :max")
end
