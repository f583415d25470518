"""EKFAC: the GGN as one block for each layer, diagonal in a Kronecker basis (George et al., 2018)."""
