"""The size and type of a report's plots, and how each algorithm looks in all of them."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from matplotlib import font_manager

from jaxmarl_ltl._core.settings import Between, Settings, convert
from jaxmarl_ltl.errors import UserError, resolve_name

WIDTHS = {"column": 3.25, "page": 6.75}  # in inches, of a paper in two columns
GREY = "#666666"
_FALLBACK_FONT = "DejaVu Sans"  # which comes with Matplotlib, and has many scripts
_NARROWEST = 24  # in ems
# The first seven colours suit colour-blind readers. The three lengths share no factor.
_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333"),
    *("#882255", "#999933", "#7755cc", "#8c564b"),
)
_MARKERS = "os^DvP<X"
_DASHES = ("-", (0, (4, 1.5)), (0, (5, 1, 1, 1)), (0, (2, 1)), (0, (3, 1, 1, 1, 1, 1)))


@dataclass(frozen=True)
class Style(Settings):
    """`width` is one of `WIDTHS`, or inches. `font_size` is in points, and ticks have one less."""

    width: Any = "column"
    font: str = _FALLBACK_FONT
    font_size: Annotated[float, Between(5, 24)] = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(width := self.width, str):
            width = WIDTHS[resolve_name("width", width, WIDTHS)]
        width = convert("width", width, Annotated[float, Between(1, 40)])
        if width < (least := _NARROWEST * self.font_size / 72):
            raise UserError(
                f"Type of {self.font_size:g} points needs a width of {least + 0.005:.2f} inches, "
                f"not {width:g}. Raise the width, or lower the font size."
            )
        fonts = sorted(font_manager.get_font_names())
        object.__setattr__(self, "width", width)
        object.__setattr__(self, "font", resolve_name("font", self.font, fonts))

    @property
    def rc(self) -> Any:
        """Matplotlib's settings."""
        small = ("xtick.labelsize", "ytick.labelsize", "legend.fontsize")
        return dict.fromkeys(small, self.font_size - 1) | {
            "figure.figsize": (self.width, self.width),
            "savefig.bbox": "standard",
            "savefig.pad_inches": 0,
            "font.family": [self.font, _FALLBACK_FONT],
            "font.size": self.font_size,
            "axes.labelsize": self.font_size,
            "axes.titlesize": self.font_size,
            "text.parse_math": False,  # a name may have dollar signs
            "text.usetex": False,
            "axes.formatter.use_mathtext": False,
            "axes.formatter.useoffset": False,
            "pdf.fonttype": 42,  # which publishers ask for
            "svg.hashsalt": "report",
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.axisbelow": True,
            "axes.linewidth": 0.6,
            "lines.linewidth": 1.2,
            "lines.markersize": 4,
            "xtick.major.size": 2.5,
            "ytick.major.size": 2.5,
            "grid.alpha": 0.3,
            "grid.linewidth": 0.5,
            "legend.frameon": False,
        }


class Look(NamedTuple):
    """Differs in more than colour, for print in grey."""

    colour: str
    marker: str
    dashes: Any


def looks(labels: Iterable[str]) -> dict[str, Look]:
    cycles = map(itertools.cycle, (_COLOURS, _MARKERS, _DASHES))
    return dict(zip(dict.fromkeys(labels), map(Look, *cycles), strict=False))
