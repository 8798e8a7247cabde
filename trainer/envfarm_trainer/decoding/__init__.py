"""Forward passes for the embedded sampler: which tokens each takes, and what is kept between."""
