from gradserve_layers._interp.interpolation import interp1d

__all__ = ["interp1d"]
