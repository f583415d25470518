"""The loss of one batch, its weight, and `DataLoss`, the loss over all of them."""
