"""Each sample's own loss, and its gradient by a layer's parameters."""
