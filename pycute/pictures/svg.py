"""Figures as SVG."""

from collections.abc import Iterable
from html import escape

from pycute.pictures.geometry import FONT_SIZE, Label, Line, lay_out
from pycute.pictures.model import Figure, printable
from pycute.pictures.palette import INK, MARGIN_INK


def to_svg(figure: Figure) -> str:
    # No style sheet and no ids: a notebook puts the SVG inline, where both would reach the rest of the page.
    page = lay_out(figure)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{page.width}" height="{page.height}"'
        f' viewBox="0 0 {page.width} {page.height}" role="img" font-size="{FONT_SIZE}"'
        ' font-family="ui-monospace,Menlo,Consolas,DejaVu Sans Mono,monospace">',
        f"<title>{escape(printable(figure.title))}</title>",
    ]
    for fill, boxes in page.boxes.items():
        outline = "".join([f"M{x} {y}h{width}v{height}h-{width}z" for x, y, width, height in boxes])
        parts.append(f'<path fill="{fill}" d="{outline}"/>')
    parts += [_lines(lines, INK, thickness) for thickness, lines in page.rules.items()]
    if page.brackets:
        parts.append(_lines(page.brackets, MARGIN_INK, 1))
    parts += [
        _texts(page.cell_labels, f'fill="{INK}" text-anchor="middle"'),
        _texts(page.margin_labels, f'fill="{MARGIN_INK}" text-anchor="middle"'),
        _texts(page.headings, f'fill="{MARGIN_INK}" font-weight="bold"'),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _lines(lines: Iterable[Line], colour: str, thickness: float) -> str:
    path = "".join(f"M{x0} {y0}L{x1} {y1}" for x0, y0, x1, y1 in lines)
    return f'<path stroke="{colour}" stroke-width="{thickness}" d="{path}"/>'


def _texts(labels: Iterable[Label], attributes: str) -> str:
    texts = "".join([f'<text x="{x}" y="{y}">{escape(text)}</text>' for x, y, text in labels])
    return f"<g {attributes}>{texts}</g>"
