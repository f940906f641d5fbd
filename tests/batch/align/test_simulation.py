from benchmarks.align_noise import simulate_run


def test_noise_labels_rarely_give_an_improvement_and_a_real_gain_does():
    noise_claims = [simulate_run(seed, row_count=60) for seed in range(60)]
    assert noise_claims.count(True) <= 3
    assert all(simulate_run(seed, 300, accuracies=(0.6, 0.6, 0.95)) for seed in range(3))
