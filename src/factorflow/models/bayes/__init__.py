"""The implementation of `bayes-svd`: its Gibbs sampler, and the fixed-size posterior summary that it
saves."""
