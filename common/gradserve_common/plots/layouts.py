"""The widths that a plot is drawn for. Its letters have one size, so on a narrow screen fewer must fit in a line."""

import textwrap
from typing import Literal, NamedTuple

from gradserve_common.protocol.plots import label

LayoutName = Literal["wide", "narrow"]


class Layout(NamedTuple):
    width: float  # this and the two heights of a panel are in inches
    height: float
    surface_height: float
    characters: int  # of a title's or a label's line
    tick_characters: int  # of all the names along an axis, before they must slant
    most_names: int
    slant: int  # in degrees
    slanted_size: float
    slanted_inches: float  # of height, for each character of a name
    text_columns: int  # of a line of tokens
    text_margin: int  # before a text's first token. With none, its name has a line to itself.

    def wrapped(self, text: str) -> str:
        text = label(text, 100)
        return text if len(text) <= self.characters else textwrap.fill(text, self.characters)


LAYOUTS: dict[LayoutName, Layout] = {
    "wide": Layout(
        width=8.0,
        height=3.5,
        surface_height=6.2,
        characters=100,
        tick_characters=85,
        most_names=36,
        slant=55,
        slanted_size=8,
        slanted_inches=0.052,
        text_columns=108,
        text_margin=20,
    ),
    "narrow": Layout(
        width=3.6,
        height=3.0,
        surface_height=4.2,
        characters=28,
        tick_characters=32,
        most_names=12,
        slant=90,
        slanted_size=9,
        slanted_inches=0.07,
        text_columns=38,
        text_margin=0,
    ),
}
