"""An audit's figures, and its page."""

import json
from typing import Any

import numpy as np

from lpaa.bench.mistakes import is_near_chance
from lpaa.bench.rates import Outcome
from lpaa.bench.report import gallery, page, plots
from lpaa.bench.report.results import Results, Scored, difference
from lpaa.bench.report.tables import NOTHING, Cell, Table, rate_cell, short_names
from lpaa.bench.statistics import wilson
from lpaa.values import budget_text

KINDS = {"noise": "Random noise", "transfer": "Transfer", "white_box": "White box"}
_BARE = 0
"""The judge with no defence."""
_FEWEST_CORRECT, _MOST_CLASSES, _MOST_PICTURES = 10, 10, 6
_VISIBILITY = {
    "2/255": "cannot be seen",
    "4/255": "can hardly be seen",
    "8/255": "is a faint texture",
    "16/255": "is a visible texture",
}


class Findings:
    def __init__(self, results: Results) -> None:
        self.results, self.about = results, results.grid["audit"]
        by_budget = sorted(results.sets, key=lambda scored: scored.about["eps"])
        self.sets = {(budget_text(s.about), s.about["attack"]): s for s in by_budget}
        self.budgets = list(dict.fromkeys(budget for budget, _ in self.sets))
        self.strongest = self.sets[self.budgets[-1], "transfer"]
        self.clean = self.strongest.clean[:, :, 0]

    def rates(self, budget: str, kind: str, judge: int = _BARE) -> dict[str, Any]:
        scored = self.sets.get((budget, kind))
        return self.results.rates([scored.outcomes[judge]] if scored else [])

    def accuracy(self, judge: int = _BARE) -> float | None:
        answers = self.clean[judge]
        return (
            float((answers == self.results.labels)[answers >= 0].mean())
            if answers.max() >= 0
            else None
        )

    def doubt(self) -> str | None:
        """Why the rates say nothing, if they do not."""
        labels, answers = self.results.labels, self.clean[_BARE]
        if self.results.share_done < 1:
            return "The audit has not finished."
        right = answers == labels
        by_class = [right[labels == each].mean() for each in np.unique(labels)]
        if len(set(answers.tolist())) == 1 and len(by_class) > 1:
            return "The model gives every image the same class."
        if (
            is_near_chance(float(np.mean(by_class)), self.about["classes"])
            or right.sum() < _FEWEST_CORRECT
        ):
            return f"The model gets only {right.sum()} of {len(right)} clean images right."
        for surrogate in self.about["surrogates"]:
            if is_near_chance(surrogate["accuracy"], self.about["classes"]):
                return f"The surrogate {surrogate['name']} is near chance on these images."
        return None

    def figures(self) -> dict[str, Any]:
        """The content of `audit.json`."""

        def each(key: str, judge: int = _BARE) -> dict[str, dict[str, Any]]:
            return {
                b: {kind: self.rates(b, kind, judge)[key] for kind in KINDS} for b in self.budgets
            }

        return self.about | {
            "summary": self.summary(),
            "conclusive": self.doubt() is None,
            "images": len(self.results.labels),
            "clean_correct": int((self.clean[_BARE] == self.results.labels).sum()),
            "clean_accuracy": self.accuracy(),
            "gradients_per_image": self.strongest.gradients,
            "budgets": each("success"),
            "intervals": each("interval"),
            "defenses": [
                {
                    "defense": judge["defense"],
                    "clean_accuracy": self.accuracy(at),
                    "budgets": each("success", at),
                    "intervals": each("interval", at),
                }
                for at, judge in enumerate(self.results.judges)
                if judge["defense"]
            ],
            "weakest_classes": self.classes(),
        }

    def classes(self) -> list[dict[str, Any]]:
        """By the share of a class's clean-correct images that are fooled, over all budgets."""
        rows = []
        outcomes = [self.sets[budget, "transfer"].outcomes[_BARE] for budget in self.budgets]
        for number in np.unique(self.results.labels).tolist():
            own = self.results.labels == number
            counts = [_counts(outcome, own) for outcome in outcomes]
            if all(correct for _, correct in counts):
                fooled = {b: count for b, (count, _) in zip(self.budgets, counts, strict=True)}
                name = gallery.class_name(self.results, number)
                rows.append(
                    {
                        "class": name,
                        "images": int(own.sum()),
                        "clean_correct": counts[-1][1],
                        "fooled": fooled,
                    }
                )
        # By the interval's lower end, so that one image of one does not lead.
        return sorted(
            rows, key=lambda r: -sum(wilson(f, r["clean_correct"])[0] for f in r["fooled"].values())
        )

    def summary(self) -> list[str]:
        if doubt := self.doubt():
            return [f"This audit says nothing about robustness. {doubt}"]
        last = self.budgets[-1]
        transfer, noise, white = (
            self.rates(last, kind) for kind in ("transfer", "noise", "white_box")
        )
        lines = [
            f"Someone who has only public models fooled this one on {transfer['fooled']} of the "
            f"{transfer['clean_correct']} images that it gets right ({_percent(transfer)}), with a "
            f"change of {last}, which {_VISIBILITY[last]}. Random noise of that size fooled it on "
            f"{noise['rate']:.0%}."
        ]
        first = next((b for b in self.budgets if self._is_lower(b, "noise", _BARE)), None)
        if first is None:
            lines.append("At no budget was the attack clearly stronger than noise.")
        elif first != last:
            lines.append(
                f"The attack already beats noise at {first}, a change that {_VISIBILITY[first]}: "
                f"it fooled {self.rates(first, 'transfer')['rate']:.0%}."
            )
        if white["rate"] is not None:
            least = self.rates(self.budgets[0], "white_box")["rate"]
            lines.append(
                f"Someone who has the model itself fooled it on {white['rate']:.0%} at {last}, "
                f"and on {least:.0%} at {self.budgets[0]}."
            )
        caution = "A low transfer rate does not prove robustness: a stronger attack may do better."
        return [*lines, self._best_defense(), caution]

    def _is_lower(self, budget: str, kind: str, judge: int, level: float = 0.05) -> bool:
        """Than the transfer attack on the bare model, by a paired test."""
        bare, other = (
            self.sets[budget, "transfer"].outcomes[_BARE],
            self.sets[budget, kind].outcomes[judge],
        )
        gap = difference([(other, bare)])
        return bool(gap and gap.mean < 0 and gap.p < level)

    def _best_defense(self) -> str:
        tried = [(b, at) for b in self.budgets for at in range(1, len(self.results.judges))]
        helped = [
            (b, at) for b, at in tried if self._is_lower(b, "transfer", at, 0.05 / len(tried))
        ]
        if not helped:
            return "None of the defences clearly lowered the transfer rate on these images."

        def gain(pair: tuple[str, int]) -> float:
            return (
                self.rates(pair[0], "transfer")["rate"]
                - self.rates(pair[0], "transfer", pair[1])["rate"]
            )

        budget, at = max(helped, key=gain)
        before, after = (self.rates(budget, "transfer", judge)["rate"] for judge in (_BARE, at))
        return (
            f"Of the defences, {self.results.judges[at]['defense']} helped most: at {budget} "
            f"it took the transfer rate from {before:.0%} to {after:.0%}, and clean accuracy from "
            f"{self.accuracy():.0%} to {self.accuracy(at):.0%}. It was not attacked adaptively."
        )


def _counts(outcome: Outcome, among: Any) -> tuple[int, int]:
    counted = outcome.correct & among
    return int((outcome.fooled & counted).sum()), int(counted.sum())


def _percent(found: dict[str, Any]) -> str:
    return "{:.0%}; 95% interval {:.0%} to {:.0%}".format(found["rate"], *found["bounds"])


def audit_texts(results: Results) -> dict[str, str]:
    findings = Findings(results)
    figures = findings.figures()
    kinds = {
        kind: name for kind, name in KINDS.items() if (findings.budgets[0], kind) in findings.sets
    }
    curves = {
        name: [
            plots.Point(int(budget.partition("/")[0]), found["rate"], found["bounds"])
            for budget in findings.budgets
            if (found := findings.rates(budget, kind))["rate"] is not None
        ]
        for kind, name in kinds.items()
    }
    caption = "Images fooled, of those that the model gets right when clean, with 95% intervals"
    curves = {name: points for name, points in reversed(curves.items()) if points}
    html = page.render(
        "audit.html",
        results,
        title=f"Audit of {short_names(results)[findings.about['model']]}",
        figures=figures,
        curve=[plots.plot(caption, curves, "Largest change, in levels of 255", "Fooled, %")]
        if curves
        else [],
        budgets=_table(
            ["Attack", *findings.budgets],
            [
                [Cell(name), *(rate_cell(findings.rates(b, kind)) for b in findings.budgets)]
                for kind, name in kinds.items()
            ],
        ),
        defenses=_defense_table(findings),
        classes=_class_table(figures["weakest_classes"][:_MOST_CLASSES], findings.budgets),
        cards=_mistakes(results, findings.strongest),
    )
    return {"audit.json": json.dumps(figures, indent=2) + "\n", "report.html": html}


def _table(headers: list[str], rows: list[list[Cell]]) -> Table:
    return Table("", headers, [("", rows)])


def _defense_table(findings: Findings) -> Table:
    rows, bare = [], findings.accuracy()
    for at, judge in enumerate(findings.results.judges):
        clean, own = Cell(NOTHING), findings.accuracy(at)
        if own is not None and bare is not None:
            clean = Cell(f"{100 * own:.1f}", f"{100 * (own - bare):+.1f} points" * (at != _BARE))
        rates = (rate_cell(findings.rates(budget, "transfer", at)) for budget in findings.budgets)
        rows.append([Cell(judge["defense"] or "None"), clean, *rates])
    return _table(["Defence", "Clean accuracy", *findings.budgets], rows)


def _class_table(classes: list[dict[str, Any]], budgets: list[str]) -> Table:
    def cells(row: dict[str, Any]) -> list[Cell]:
        right = row["clean_correct"]
        fooled = (
            Cell(f"{count} of {right}", rate=count / right) for count in row["fooled"].values()
        )
        return [Cell(row["class"]), Cell(f"{right} of {row['images']}"), *fooled]

    return _table(["Class", "Right when clean", *budgets], list(map(cells, classes)))


def _mistakes(results: Results, scored: Scored) -> list[gallery.Card]:
    outcome = scored.outcomes[_BARE]
    fooled = np.flatnonzero(outcome.fooled & outcome.correct).tolist()
    surest = sorted(fooled, key=lambda at: -scored.adversarial[_BARE, at, 1])[:_MOST_PICTURES]
    return [*filter(None, (gallery.card(results, scored, at, [_BARE]) for at in surest))]
