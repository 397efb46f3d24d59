"""What a sweep found, as a ranking and as `results.csv`."""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrl.core.criteria import RETURN, Criterion
from jaxrl.core.text import assignments, columns, csv_text, plain
from jaxrl.runs.store.paths import write_whole


@dataclasses.dataclass(frozen=True)
class Member:
    """One run of a sweep. `jaxrl.load_policy(member.run_dir)` gives its policy."""

    run_dir: Path
    settings: dict[str, Any]  # the varied ones
    seed: int
    score: float  # by the sweep's `rank_by`, or NaN if it diverged
    diverged_at: int | None


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep:
    """`members`, best first. It prints as a table of settings, ranked by their mean over seeds.

    With several environments, each is ranked apart, one after another.
    """

    members: list[Member]
    rank_by: str = RETURN
    _envs: Mapping[Path, str] = dataclasses.field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        return "\n\n".join(map(self._table, self._by_env()))

    def _by_env(self) -> list[list[Member]]:
        """Returns in different environments cannot be compared."""
        groups = defaultdict(list)
        for x in self.members:
            groups[self._envs.get(x.run_dir, x.settings.get("env"))].append(x)
        return list(groups.values())

    def _table(self, members: list[Member]) -> str:
        groups, names = defaultdict(list), _varied(members)
        for member in members:
            groups[tuple(assignments(member.settings))].append(member)
        mean = "mean" if self.rank_by == RETURN else plain(Criterion.of(self.rank_by).metric)
        rows = [["rank", *map(plain, names), mean, "std", "seeds", "best run"]]
        for rank, group in enumerate(sorted(groups.values(), key=self._merit, reverse=True), 1):
            scores, best = _finite(group), group[0]
            lost = sum(x.diverged_at is not None for x in group)
            rows.append(
                [
                    str(rank),
                    *(plain(best.settings.get(name, "-")) for name in names),
                    f"{statistics.mean(scores):.2f}" if scores else "-",
                    f"{statistics.stdev(scores):.2f}" if len(scores) > 1 else "-",
                    f"{len(group)} ({lost} diverged)" if lost else str(len(group)),
                    plain(str(best.run_dir)) if scores else "-",
                ]
            )
        return columns(rows)

    def _merit(self, members: list[Member]) -> tuple[float, float]:
        return Criterion.of(self.rank_by).merit_of_seeds([x.score for x in members])


def ranked(members: list[Member], envs: Any = (), rank_by: Any = RETURN) -> Sweep:
    """`envs` maps each run to its env, unless its settings have that."""
    found = Sweep(members, str(rank_by), dict(envs))
    groups = (
        sorted(some, key=lambda x: found._merit([x]), reverse=True) for some in found._by_env()
    )
    return dataclasses.replace(found, members=[x for some in groups for x in some])


def write_table(folder: Path, sweep: Sweep) -> None:
    names = _varied(sweep.members)
    rows: list[Any] = [["run", *names, "seed", "score", "diverged_at"]]
    for x in sweep.members:
        score = x.score if math.isfinite(x.score) else ""
        settings = (x.settings.get(name, "") for name in names)
        rows.append([x.run_dir.name, *settings, x.seed, score, x.diverged_at or ""])
    write_whole(folder / "results.csv", csv_text(rows).encode())


def _varied(members: list[Member]) -> list[str]:
    return list(dict.fromkeys(name for member in members for name in member.settings))


def _finite(members: list[Member]) -> list[float]:
    return [member.score for member in members if math.isfinite(member.score)]
