"""`make sweep`: every operator and module that torch has samples of, against differences in float64."""
