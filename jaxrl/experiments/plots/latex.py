"""A table as LaTeX that needs no package, and shows its text as it was typed."""

import re
import unicodedata
from collections.abc import Iterator

_TEXT = {x: f"\\{x}" for x in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After the end of a row, these two would be read as its options.
    "*": "{*}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",  # The default text font has no straight one.
}
_BY_NAME = {
    "LEFT SINGLE QUOTATION MARK": r"\textquoteleft{}",
    "RIGHT SINGLE QUOTATION MARK": r"\textquoteright{}",
    "LEFT DOUBLE QUOTATION MARK": r"\textquotedblleft{}",
    "RIGHT DOUBLE QUOTATION MARK": r"\textquotedblright{}",
    "EN DASH": r"\textendash{}",
    "EM DASH": r"\textemdash{}",
    "MINUS SIGN": "$-$",
    "PLUS-MINUS SIGN": r"$\pm$",
    "MULTIPLICATION SIGN": r"$\times$",
    "LESS-THAN OR EQUAL TO": r"$\leq$",
    "GREATER-THAN OR EQUAL TO": r"$\geq$",
    "NOT EQUAL TO": r"$\neq$",
    "ALMOST EQUAL TO": r"$\approx$",
    "INFINITY": r"$\infty$",
    "NABLA": r"$\nabla$",
    "SQUARE ROOT": r"$\surd$",
    "RIGHTWARDS ARROW": r"$\rightarrow$",
    "LEFTWARDS ARROW": r"$\leftarrow$",
}
# In Unicode's order, each with the Latin letter that stands for its capital if it has no command.
_GREEK = """alpha:A beta:B gamma delta varepsilon:E zeta:Z eta:H theta iota:I kappa:K lambda mu:M
nu:N xi o:O pi rho:P varsigma sigma tau:T upsilon phi chi:X psi omega"""


def _greek() -> Iterator[tuple[str, str]]:
    for code, entry in enumerate(_GREEK.split(), ord("\N{GREEK SMALL LETTER ALPHA}")):
        name, _, latin = entry.partition(":")
        yield chr(code), "$o$" if name == "o" else f"$\\{name}$"
        yield chr(code).upper(), latin or f"$\\{name.title()}$"


_TEXT |= {unicodedata.lookup(name): text for name, text in _BY_NAME.items()} | dict(_greek())


def tabular(cells: list[list[str]], caption: list[str]) -> str:
    """The first row of `cells` is the header. Each line of `caption` spans the table's foot."""
    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in cells)
    width = len(cells[0])
    notes = [rf"\multicolumn{{{width}}}{{l}}{{\footnotesize {escaped(x)}}} \\" for x in caption]
    lines = [r"\hline", header, r"\hline", *rows, r"\hline", *notes]
    return "\n".join([rf"\begin{{tabular}}{{l{'r' * (width - 1)}}}", *lines, r"\end{tabular}", ""])


def escaped(text: str) -> str:
    text = "".join(map(_character, unicodedata.normalize("NFC", text)))
    text = re.sub(r"(?<![^ (])-(?=\d)", "$-$", text)
    return re.sub(r"([-,])(?=\1)", r"\1{}", text)  # TeX would join them into a dash or a quote.


def _character(x: str) -> str:
    """A variant, such as the micro sign or a subscript, is written by way of its plain form."""
    if x in _TEXT:
        return _TEXT[x]
    base, kind = unicodedata.normalize("NFKC", x), unicodedata.decomposition(x).partition(" ")[0]
    text = "".join(_TEXT.get(part, part) for part in base)
    script = {"<sub>": "textsubscript", "<super>": "textsuperscript"}.get(kind)
    return f"\\{script}{{{text}}}" if script else text
