"""Running and reading autograd's graphs, and trying their derivatives against differences."""
