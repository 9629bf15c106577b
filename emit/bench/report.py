"""Results as Markdown tables."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from emit.bench.results import Measured, MeasuredRow, Results

MANY_CASES = 20  # A row with more is a sweep.


def ratio(case: Measured) -> float | None:
    """The peer's time over ours, if both were measured."""
    return case["peer_us"] / case["ours_us"] if "ours_us" in case else None


def figure(row: MeasuredRow) -> float | None:
    """The geometric mean of a row's ratios, or the worst. A row with a failed case has none."""
    if any("problem" in case or "ours_us" not in case for case in row["cases"]):
        return None
    return min(ratios(row)) if row.get("by_worst") else statistics.geometric_mean(ratios(row))


def ratios(row: MeasuredRow) -> list[float]:
    """Of the cases that were measured, from the least."""
    return sorted(filter(None, map(ratio, row["cases"])))


def summary(results: Results) -> str:
    """A line for each row."""
    lines = []
    for row in results["rows"]:
        mean, spread = figure(row), ratios(row)
        missing = "FAILED" if any("problem" in case for case in row["cases"]) else "not finished"
        extremes = [_number(spread[0]), _number(spread[-1])] if len(spread) > 1 else ["", ""]
        work = row["work"].replace("*", r"\*")
        lines.append([work, row["peer"], _number(mean) or missing, str(len(row["cases"])), *extremes])
    return _table(["Work", "Peer", "Peer's time / ours", "Cases", "Least", "Most"], lines, right=range(2, 6))


def details(results: Results) -> str:
    """A line for each case, and after them what went wrong. Of a long row, only the cases that lose are listed."""
    lines, problems = [], []
    for row in results["rows"]:
        for case in row["cases"]:
            if "problem" in case:
                problems.append(f"- {row['key']}, {case['name']}: {' '.join(case['problem'].split())[:400]}")
            if "ours_us" in case and (len(row["cases"]) <= MANY_CASES or case["peer_us"] < case["ours_us"]):
                times = [_time(case["ours_us"]), _time(case["peer_us"]), _number(ratio(case)), _rate(case)]
                errors = [_error(case["our_error"]), _error(case["peer_error"])]
                lines.append([row["key"], case["name"], *times, *errors, str(case.get("sm_mhz") or "")])
    head = ["Row", "Case", "Ours", "Peer", "Ratio", "Our rate", "Our error", "Peer's", "MHz"]
    return "\n\n".join(filter(None, [_table(head, lines, right=range(2, 9)) if lines else "", "\n".join(problems)]))


def setting(results: Results) -> str:
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items() if version)
    return f"{machine['gpu']} with {machine['sms']} SMs; {versions}."


def markdown(results: Results) -> str:
    return "\n\n".join([details(results), summary(results), setting(results)]) + "\n"


def _number(x: float | None) -> str:
    return "" if x is None else f"{x:.2f}"


def _error(x: float | None) -> str:
    return "NaN" if x is None else f"{x:.1e}" if x else "0"


def _time(us: float) -> str:
    return f"{us / 1000:.0f} ms" if us >= 1e5 else f"{us:.0f} us" if us >= 1000 else f"{us:.1f} us"


def _rate(case: Measured) -> str:
    """Bytes for what memory bounds, which on any recent GPU is less than about 200 operations a byte."""
    flops, nbytes, us = case.get("flops", 0), case.get("bytes", 0), case["ours_us"]
    if flops > 200 * nbytes:
        return f"{flops / us / 1e6:.0f} TFLOP/s"
    return f"{nbytes / us / 1e6:.2f} TB/s" if nbytes else ""


def _table(head: list[str], lines: list[list[str]], right: Sequence[int]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(head, *lines, strict=True)]
    rule = ["-" * (width - 1) + (":" if i in right else "-") for i, width in enumerate(widths)]

    def spelt(cells: list[str]) -> str:
        padded = (cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(cells))
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(spelt, [head, rule, *lines]))
