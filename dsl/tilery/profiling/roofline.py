"""Draws a call under the two roofs of its machine: the rate of arithmetic, and that of memory."""

from __future__ import annotations

import math
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from tilery.profiling.report import scaled
from tilery_compiler.backend.profiles import Peaks

_WIDTH, _HEIGHT = 480, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 464, 18, 220
_MOST_TICKS = 7


class _Axis(NamedTuple):
    """Logarithmic, from one power of ten to another, and from one pixel to another."""

    low: int
    high: int
    start: int
    stop: int

    @staticmethod
    def around(numbers: list[float], start: int, stop: int) -> _Axis:
        low, high = math.log10(min(numbers) / 1.5), math.log10(max(numbers) * 1.5)
        return _Axis(math.floor(low), math.ceil(high), start, stop)

    def at(self, number: float) -> float:
        part = (math.log10(number) - self.low) / (self.high - self.low)
        return round(self.start + part * (self.stop - self.start), 1)

    def ticks(self) -> list[float]:
        step = math.ceil((self.high - self.low) / _MOST_TICKS)
        return [10.0**power for power in range(self.low, self.high + 1, step)]


def roofline(peaks: Peaks, operations: int, moved: int, seconds: float) -> Element:
    """For a call that did both."""
    intensity = operations / moved
    rate = operations / seconds
    ridge = peaks.operations / peaks.bytes
    x = _Axis.around([intensity, ridge / 4, ridge * 4], _LEFT, _RIGHT)
    least, most = 10.0**x.low, 10.0**x.high
    y = _Axis.around([rate, least * peaks.bytes, peaks.operations], _BOTTOM, _TOP)
    roof = min(peaks.operations, intensity * peaks.bytes)
    verdict = f"{rate / roof:.0%} of the {'memory' if intensity < ridge else 'arithmetic'} roof"
    svg = Element("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")
    SubElement(svg, "title").text = f"Roofline: this call reaches {verdict}"

    def path(kind: str, *points: tuple[float, float]) -> None:
        SubElement(svg, "polyline", {"class": kind}, points=" ".join(f"{a},{b}" for a, b in points))

    def label(text: str, left: float, top: float, anchor: str, kind: str = "") -> None:
        attributes = {"x": str(left), "y": str(top), "text-anchor": anchor, "class": kind}
        SubElement(svg, "text", attributes).text = text

    for tick in x.ticks():
        path("grid", (x.at(tick), _TOP), (x.at(tick), _BOTTOM))
        label(f"{tick:g}", x.at(tick), _BOTTOM + 15, "middle")
    for tick in y.ticks():
        path("grid", (_LEFT, y.at(tick)), (_RIGHT, y.at(tick)))
        label(scaled(tick, "op/s"), _LEFT - 6, y.at(tick) + 4, "end")
    label("operations for each byte", (_LEFT + _RIGHT) / 2, _HEIGHT - 6, "middle")
    top, left, own = y.at(peaks.operations), x.at(intensity), y.at(rate)
    path("roof", (x.at(least), y.at(least * peaks.bytes)), (x.at(ridge), top), (x.at(most), top))
    label(scaled(peaks.operations, "op/s"), _RIGHT, top - 6, "end")
    label(scaled(peaks.bytes, "B/s"), x.at(ridge / 2) - 8, y.at(peaks.operations / 2), "end")
    path("gap", (left, own), (left, y.at(roof)))
    SubElement(svg, "circle", cx=str(left), cy=str(own), r="5")
    is_left = left < (_LEFT + _RIGHT) / 2
    label(verdict, left + (9 if is_left else -9), own + 14, "start" if is_left else "end", "call")
    return svg
