"""Rows of figures, each beside its target."""

import statistics


class Report:
    def __init__(self):
        self.missed = []
        self._lines = []

    def heading(self, text):
        self._lines.append((text, None, None))
        print(f"\n{text}", flush=True)

    def row(self, label, figure, detail="", at_most=None, at_least=None):
        self._lines.append((label, figure, (at_most, at_least)))
        verdict = ""
        if at_most is not None or at_least is not None:
            met = figure <= at_most if at_least is None else figure >= at_least
            target = f"<= {at_most}" if at_least is None else f">= {at_least}"
            verdict = f"{target} {'met' if met else 'MISSED'}"
            if not met:
                self.missed.append(label)
        print(f"  {label:<46}{figure:>8.2f}  {verdict:<15}{detail}", flush=True)

    def repeat(self, part, runs):
        """Runs `part(report)` that often, and then reports each figure's median and range."""
        if runs == 1:
            return part(self)
        for report in (reports := [Report() for _ in range(runs)]):
            part(report)
        for lines in zip(*(report._lines for report in reports), strict=True):
            (text, _, target), figures = lines[0], [figure for _, figure, _ in lines]
            if target:
                spread = f"runs from {min(figures):.2f} to {max(figures):.2f}"
                self.row(text, statistics.median(figures), spread, *target)
            else:
                self.heading(f"Median of {runs} runs. {text.partition(':')[0]}")
        return None
