from gradserve_layers._interp.interpolation import interp1d, interpolate

__all__ = ["interp1d", "interpolate"]
