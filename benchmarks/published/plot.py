"""Draws modelled against published times as SVG, on logarithmic axes."""

import math
from collections.abc import Mapping
from xml.etree.ElementTree import Element, indent, tostring

from npuc.simulator.timing.picture import add_element
from published.rows import Row

_SIDE, _LEFT, _TOP = 480, 76, 44
_FIRST, _LAST = -4, -0.75  # Powers of ten, in seconds.
_TICKS = {-4: "0.1 ms", -3: "1 ms", -2: "10 ms", -1: "100 ms"}
_COLOURS = {"gemm": "#1c7ed6", "gemv": "#d9480f", "elementwise": "#7048e8", "ddr": "#2b8a3e"}
_BANDS = ((0.5, "#f1f3f5"), (0.2, "#dee2e6"))


def _point(published: float, modelled: float) -> tuple[float, float]:
    x, y = (
        (math.log10(time) - _FIRST) / (_LAST - _FIRST) * _SIDE for time in (published, modelled)
    )
    return _LEFT + x, _TOP + _SIDE - y


def plot(modelled: Mapping[Row, float]) -> str:
    width, height = _LEFT + _SIDE + 24, _TOP + _SIDE + 52
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    svg.attrib |= {"font-family": "sans-serif", "font-size": "13"}
    add_element(svg, "rect", width=width, height=height, fill="white")
    title = f"Modelled against published time, {len(modelled)} designs"
    add_element(svg, "text", title, x=_LEFT, y=28, font_size=16, font_weight="bold")
    _axes(svg)
    for row, seconds in modelled.items():
        mark = _mark(svg, *_point(row.published_seconds, seconds), _COLOURS[row.family], row.fitted)
        add_element(mark, "title", f"{row.id}: {seconds / row.published_seconds - 1:+.0%}")
    legend = [(name, colour, False) for name, colour in _COLOURS.items()]
    legend += [("held out", "black", False), ("fitted", "black", True)]
    for line, (name, colour, hollow) in enumerate(legend):
        _mark(svg, _LEFT + 18, _TOP + 20 + 20 * line, colour, hollow)
        add_element(svg, "text", name, x=_LEFT + 30, y=_TOP + 24 + 20 * line)
    note = "bands: within 20% and 50%"
    add_element(svg, "text", note, x=_LEFT + _SIDE - 10, y=_TOP + _SIDE - 12, text_anchor="end")
    indent(svg)
    return tostring(svg, encoding="unicode") + "\n"


def _mark(svg: Element, x: float, y: float, colour: str, hollow: bool) -> Element:
    fill = "white" if hollow else colour
    return add_element(svg, "circle", cx=x, cy=y, r=4, fill=fill, stroke=colour, stroke_width=1.5)


def _axes(svg: Element) -> None:
    low, high, bottom = 10.0**_FIRST, 10.0**_LAST, _TOP + _SIDE
    for error, colour in (*_BANDS, (0.005, "#868e96")):
        over, under = 1 + error, 1 - error
        corners = [(low, low), (low, low * over), (high / over, high), (high, high)]
        corners += [(high, high * under), (low / under, low)]
        points = " ".join("{:.1f},{:.1f}".format(*_point(*corner)) for corner in corners)
        add_element(svg, "polygon", points=points, fill=colour)
    add_element(svg, "rect", x=_LEFT, y=_TOP, width=_SIDE, height=_SIDE, fill="none", stroke="gray")
    for power, label in _TICKS.items():
        x, y = _point(10.0**power, 10.0**power)
        add_element(svg, "path", d=f"M{x:.1f} {bottom}v5M{_LEFT} {y:.1f}h-5", stroke="gray")
        add_element(svg, "text", label, x=x, y=bottom + 19, text_anchor="middle")
        add_element(svg, "text", label, x=_LEFT - 8, y=y + 4, text_anchor="end")
    middle = _SIDE // 2
    add_element(svg, "text", "published", x=_LEFT + middle, y=bottom + 42, text_anchor="middle")
    turn = f"translate(20 {_TOP + middle}) rotate(-90)"
    add_element(svg, "text", "modelled", transform=turn, text_anchor="middle")
