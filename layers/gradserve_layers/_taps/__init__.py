from gradserve_layers._taps.taps import Taps

__all__ = ["Taps"]
