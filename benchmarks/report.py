"""Rows of figures, each beside its target."""


class Report:
    def __init__(self):
        self.missed = []

    def heading(self, text):
        print(f"\n{text}", flush=True)

    def row(self, label, figure, detail="", at_most=None, at_least=None):
        verdict = ""
        if at_most is not None or at_least is not None:
            met = figure <= at_most if at_least is None else figure >= at_least
            target = f"<= {at_most}" if at_least is None else f">= {at_least}"
            verdict = f"{target} {'met' if met else 'MISSED'}"
            if not met:
                self.missed.append(label)
        print(f"  {label:<46}{figure:>8.2f}  {verdict:<15}{detail}", flush=True)
