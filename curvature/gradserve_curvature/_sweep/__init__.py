"""One pass over the data, whole or in pieces, which every derivative shares."""
