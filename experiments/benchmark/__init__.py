"""Speed benchmarks of ossd-jax against baselines."""
