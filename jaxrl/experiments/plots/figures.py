"""The style of every figure, and its file."""

import contextlib
import importlib.util
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl.core.errors import ConfigError, missing_extra
from jaxrl.runs.store.paths import as_file, write_whole

_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlesize": "medium",
    "grid.alpha": 0.25,
    "font.size": 9,
    "pdf.fonttype": 42,
}


def figure_file(output: Any) -> Path | None:
    """Check that a figure can be drawn, and written to `output` if that is given."""
    file = None if output is None else as_file(output, "output")
    if file is not None and file.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ConfigError(f"output is {str(file)!r}, but must end in .png, .pdf or .svg")
    if importlib.util.find_spec("matplotlib") is None:
        raise missing_extra("plotting", "plot")
    return file


@contextlib.contextmanager
def styled() -> Iterator[Any]:
    from matplotlib import pyplot

    with pyplot.rc_context(_STYLE):  # type: ignore[arg-type]
        yield pyplot


def write_figure(figure: Any, file: Path | None) -> None:
    if file is not None:
        figure.savefig(buffer := io.BytesIO(), format=file.suffix[1:].lower(), dpi=150)
        write_whole(file, buffer.getvalue())
