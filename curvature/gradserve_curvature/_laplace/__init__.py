"""The Laplace approximation: a Gaussian over the weights, its evidence and its predictions."""
