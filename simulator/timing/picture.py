"""Draws the array as SVG: what is placed where, the flows, and each tile's memory and load."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from npuc.dialect.errors import NpuError
from npuc.dialect.target import FIRST_CORE_ROW, ROWS, SHIM_ROW, Tile
from npuc.simulator.design import Design, Port
from npuc.simulator.timing.files import write_text
from npuc.simulator.timing.result import Timing

_WIDTH, _HEIGHT = 108, 66  # Of a tile,
_GAP_X, _GAP_Y = 52, 34  # and of the space beside and below it, where the flows run.
_LEFT, _TOP = 16 + _GAP_X, 72
_LANE = 5.5
_INK, _FAINT, _LOAD, _MEMORY = "#1f2933", "#cbd2d9", "#d9480f", "#1c7ed6"
_FLOW_COLOURS = ("#2b8a3e", "#7048e8", "#0b7285", "#a61e4d", "#5c940d", "#495057")


def write_picture(timing: Timing, path: str | os.PathLike[str]) -> None:
    write_text(path, array_picture(timing))


def array_picture(timing: Timing) -> str:
    """Of the configuration that works longest, with its load over all its dispatches."""
    seconds: dict[Design, float] = defaultdict(float)
    for dispatch in timing.dispatches:
        seconds[dispatch.design] += sum(step.seconds for step in dispatch.steps)
    if not seconds:
        raise NpuError("nothing was dispatched, so there is no array to draw")
    design = max(seconds, key=seconds.__getitem__)
    load: dict[Tile | Port, float] = defaultdict(float)
    dispatches = [dispatch for dispatch in timing.dispatches if dispatch.design is design]
    for dispatch in dispatches:
        for agent, busy in dispatch.busy.items():
            load[agent] += busy / seconds[design]

    width = max(_LEFT + design.columns * (_WIDTH + _GAP_X) - _GAP_X + 16, 700)
    height = _TOP + ROWS * (_HEIGHT + _GAP_Y)
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    svg.attrib |= {"font-family": "sans-serif", "font-size": "11", "fill": _INK}
    add_element(svg, "rect", width=width, height=height, fill="white")
    title = f"{design.name} on {design.target.name}: {seconds[design] * 1e6:,.1f} µs modelled"
    add_element(svg, "text", title, x=16, y=26, font_size=16, font_weight="bold")
    legend = (
        "Load is a core's busy time, or that of a tile's busiest channel. "
        "A flow is thicker the busier it is, and dashed for packets."
    )
    add_element(svg, "text", legend, x=16, y=46)
    _draw_flows(svg, design, load)
    for column in range(design.columns):
        for row in range(ROWS):
            tile = Tile(column, row)
            spanned = max(dispatch.spanned_bytes[tile] for dispatch in dispatches)
            _draw_tile(svg, design, tile, load, spanned)
    indent(svg)
    return tostring(svg, encoding="unicode") + "\n"


def add_element(
    parent: Element, tag: str, text: str | None = None, **attributes: object
) -> Element:
    values = {
        name.replace("_", "-"): f"{value:.4g}" if isinstance(value, float) else str(value)
        for name, value in attributes.items()
    }
    element = SubElement(parent, tag, values)
    element.text = text
    return element


def _corner(tile: Tile) -> tuple[int, int]:
    return _LEFT + tile.column * (_WIDTH + _GAP_X), _TOP + (ROWS - 1 - tile.row) * (
        _HEIGHT + _GAP_Y
    )


def _draw_tile(
    svg: Element, design: Design, tile: Tile, load: Mapping[Tile | Port, float], spanned: int
) -> None:
    x, y = _corner(tile)
    buffers = [buffer for buffer in design.buffers if buffer.tile == tile]
    cores = [core for core in design.cores if core.tile == tile]
    ends = {port for flow in design.flows for port in (flow.source, flow.destination)}
    channels = {port: load.get(port, 0.0) for port in sorted(ends) if port.tile == tile}
    used = bool(buffers or cores or channels)
    group = add_element(svg, "g", id=f"tile-{tile.column}-{tile.row}", opacity=1 if used else 0.35)
    notes = [f"{b.name}: {b.type.bytes:,} bytes at {b.address:,}" for b in buffers]
    notes += [f"{port}: busy {share:.0%}" for port, share in channels.items()]
    add_element(group, "title", "\n".join([str(tile), *notes]))
    add_element(
        group, "rect", x=x, y=y, width=_WIDTH, height=_HEIGHT, rx=5, fill="#f8f9fa", stroke=_INK
    )
    add_element(group, "text", str(tile), x=x + 6, y=y + 14, font_weight="bold")
    if not used:
        return
    busiest = max(channels.values(), default=0.0)
    share = load.get(tile, 0.0) if tile.row >= FIRST_CORE_ROW else busiest
    _draw_bar(group, x, y + 28, f"load {share:.0%}", share, _LOAD)
    if tile.row != SHIM_ROW:
        size = sum(buffer.type.bytes for buffer in buffers) + sum(c.stack_bytes for c in cores)
        size = max(size, spanned)  # A stream can use a memtile that has no buffers.
        text = f"{size / 1024:.0f} of {tile.kind.memory_bytes // 1024} KiB"
        _draw_bar(group, x, y + 50, text, size / tile.kind.memory_bytes, _MEMORY)


def _draw_bar(group: Element, x: int, y: int, text: str, share: float, colour: str) -> None:
    add_element(group, "text", text, x=x + 6, y=y)
    for part, fill in ((1.0, _FAINT), (min(share, 1.0), colour)):
        add_element(
            group, "rect", x=x + 6, y=y + 3, width=(_WIDTH - 12) * part, height=5, fill=fill
        )


def _draw_flows(svg: Element, design: Design, load: Mapping[Tile | Port, float]) -> None:
    """Each source has a lane beside its column, and one under each row that it reaches along.

    These are the flows' ends; the switches between them are chosen by mlir-aie's router.
    """
    sinks: dict[Port, set[Tile]] = defaultdict(set)
    for flow in design.flows:
        sinks[flow.source].add(flow.destination.tile)
    packets = {flow.source for flow in design.flows if flow.packet_id is not None}
    lanes: Counter[tuple[str, object]] = Counter()

    def lane(kind: str, key: object, room: float) -> float:
        lanes[kind, key] += 1
        return 5 + (lanes[kind, key] - 1) * _LANE % (room - 8)

    for source, tiles in sorted(sinks.items()):
        x, y = _corner(source.tile)
        trunk = x - lane("column", source.tile.column, _GAP_X)
        start = y + lane("side", source.tile, _HEIGHT)
        across = {tile.row for tile in tiles if tile.column != source.tile.column}
        under = {row: _HEIGHT + lane("row", row, _GAP_Y) for row in across}
        path = [f"M{x} {start}H{trunk}"]
        ends: list[tuple[float, float]] = []
        for tile in sorted(tiles):
            left, top = _corner(tile)
            if tile.column == source.tile.column:
                ends.append((left, top + lane("side", tile, _HEIGHT)))
                path.append(f"M{trunk} {start}V{ends[-1][1]}H{left}")
            else:
                ends.append((left + lane("bottom", tile, _WIDTH) + 8, top + _HEIGHT))
                path.append(f"M{trunk} {start}V{top + under[tile.row]}H{ends[-1][0]}V{ends[-1][1]}")
        share = load.get(source, 0.0)
        colour = _FLOW_COLOURS[(2 * min(source.tile.row, 2) + source.channel) % len(_FLOW_COLOURS)]
        group = add_element(svg, "g", fill=colour, **{"class": "flow"})
        add_element(
            group, "title", f"{source} to {', '.join(map(str, sorted(tiles)))}: busy {share:.0%}"
        )
        line = add_element(group, "path", d="".join(path), fill="none", stroke=colour)
        line.set("stroke-width", f"{0.7 + 2.8 * share:.2f}")
        if source in packets:
            line.set("stroke-dasharray", "4 2")
        for end_x, end_y in ends:
            add_element(group, "circle", cx=end_x, cy=end_y, r=3.5)
