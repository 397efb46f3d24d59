"""`jaxrl eval`."""

import argparse
import contextlib
from typing import Any

import numpy as np

from jaxrl.cli.flags import add_run_flags, parse_options
from jaxrl.cli.parsing import Parser
from jaxrl.core.config.files import refuse_imports
from jaxrl.core.config.settings import checked
from jaxrl.core.criteria import RETURN, Criterion, evaluation_names
from jaxrl.core.errors import ConfigError
from jaxrl.core.text import plain
from jaxrl.experiments.results.reading import read_runs
from jaxrl.experiments.results.scores import check_finished
from jaxrl.experiments.sweeps.outputs import Member, Sweep, ranked, write_table
from jaxrl.experiments.sweeps.sweeping import MARKER
from jaxrl.networks.policy import Policy
from jaxrl.runs.loading import load_policy
from jaxrl.runs.rescoring import Envs, envs_of
from jaxrl.runs.store.folder import hold, read_run
from jaxrl.runs.store.outcomes import Outcome, write_outcome
from jaxrl.runs.store.paths import as_folder
from jaxrl.training import evaluation
from jaxrl.training.matches import Match, compete


def main(argv: list[str]) -> None:
    parser = Parser(
        prog="jaxrl eval",
        description="Score a run's policy on its env, and on its test_env if it has one. "
        "Given a sweep, score all of its members again, and rank them.",
    )
    add_play_flags(parser, num_episodes=100)
    cap = evaluation.MAX_STEPS
    parser.add_argument("--max-steps", type=int, default=cap, metavar="N", help=f"each [{cap}]")
    add = parser.add_argument
    add("--log-info", nargs="*", metavar="NAME", help="numbers of the env's info [the run's]")
    add("--rank-by", default=RETURN, metavar="[min:]eval/METRIC", help=f"for a sweep [{RETURN}]")
    add("--save", action="store_true", help="keep a sweep's new scores, for `table`")
    add("--against", metavar="RUN", help="play this run's latest policy, from both seats")
    flags = parser.parse_args(argv)
    if flags.against is not None:
        if flags.save or flags.rank_by != RETURN or flags.log_info:
            parser.error("--against takes no --save, --rank-by or --log-info")
        print(_match(flags))
        return
    if (as_folder(flags.run) / MARKER).exists():
        with (
            hold(as_folder(flags.run), MARKER, "sweep") if flags.save else contextlib.nullcontext()
        ):
            print(_score_sweep(flags))
        return
    if flags.save or flags.rank_by != RETURN:
        parser.error(f"--save and --rank-by are for a sweep, and {flags.run} is not one")
    envs, seed, options = _read_flags(flags)
    print_scores(load_policy(flags.run, checkpoint=flags.checkpoint), envs, seed, **options)


def _read_flags(flags: argparse.Namespace) -> tuple[Envs, int, dict[str, Any]]:
    """With the options of `evaluate`. Another env may lack the run's `log_info`."""
    envs, seed, count = read_play_flags(flags)
    own = () if flags.env else read_run(as_folder(flags.run))[0].log_info
    options = {"num_episodes": count, "greedy": flags.greedy, "max_steps": flags.max_steps}
    return envs, seed, options | {"log_info": own if flags.log_info is None else flags.log_info}


def _match(flags: argparse.Namespace) -> Match:
    envs, seed, options = _read_flags(flags)
    pair = load_policy(flags.run, checkpoint=flags.checkpoint), load_policy(flags.against)
    del options["log_info"]
    env, env_options = envs[""]
    return compete(*pair, env, evaluation.scoring_key(seed), env_options=env_options, **options)


def _score_sweep(flags: argparse.Namespace) -> Sweep:
    criterion, runs = Criterion.of(flags.rank_by), read_runs(flags.run)
    members, played = [], {}
    if not isinstance(flags.checkpoint, int):
        for run in (x for x in runs if x.diverged_at is None):
            check_finished(run, "score all members at one step with --checkpoint STEP")
    shown = [name for name in ("algorithm", "env") if len({x.settings[name] for x in runs}) > 1]
    for run in runs:
        own = argparse.Namespace(**vars(flags) | {"run": str(run.run_dir)})
        envs, seed, options = _read_flags(own)
        criterion.check(evaluation_names(options["log_info"]))
        outcome, played[run.run_dir] = Outcome(diverged_at=run.diverged_at), envs[""][0]
        if outcome.diverged_at is None:
            policy = load_policy(run.run_dir, checkpoint=flags.checkpoint)
            means = evaluation.means_of(_play(policy, *envs[""], seed, options))
            outcome = Outcome(float(means[criterion.metric]))
        varied = {name: run.settings[name] for name in shown} | run.varied
        members.append(Member(run.run_dir, varied, run.settings["seed"], *outcome))
    found = ranked(members, played, criterion)
    if flags.save:  # No sweep asks for just this, so the next one scores its members afresh.
        changes = (flags.env, flags.env_options, flags.greedy, flags.checkpoint != "latest")
        is_final = not any(changes) and flags.max_steps >= evaluation.MAX_STEPS
        asked = {"rank_by": str(criterion), "eval_episodes": flags.num_episodes}
        asked = asked if is_final else {"rank_by": str(criterion)}
        for x in members:
            write_outcome(x.run_dir, asked, Outcome(x.score, x.diverged_at))
        write_table(as_folder(flags.run), found)
    return found


def add_play_flags(parser: Parser, num_episodes: int) -> None:
    add_run_flags(parser)
    add = parser.add_argument
    add(
        "--num-episodes",
        "--episodes",
        type=int,
        default=num_episodes,
        metavar="N",
        help=f"[{num_episodes}]",
    )
    add("--seed", type=int, metavar="N", help="[the run's]")
    add("--env", metavar="NAME", help="play this instead, without the run's env_options")
    add("--env-options", nargs="+", action="extend", default=[], metavar="NAME=VALUE")


def read_play_flags(flags: argparse.Namespace) -> tuple[Envs, int, int]:
    """The environments by label, the seed, and the number of episodes."""
    count = checked(
        "--num-episodes", flags.num_episodes, int, at_least=1, at_most=evaluation.MOST_EPISODES
    )
    config, info = read_run(as_folder(flags.run))
    seed = config.seed if flags.seed is None else flags.seed
    checked("--seed", seed, int, at_least=0, at_most=2**32 - 1)

    options = parse_options("env_options", flags.env_options)
    envs: Envs = {"": (flags.env, options)}
    if flags.env is None:
        if "env" in info.own:
            raise ConfigError(f"{flags.run} trained on your own env; name one with --env")
        envs = envs_of(config) | {"": (config.env, {**config.env_options, **options})}
        refuse_imports(flags.run, [name for name, _ in envs.values()], "give that name as --env")
    return envs, seed, count


def print_scores(policy: Policy, envs: Envs, seed: int, **options: Any) -> dict[str, float]:
    """It returns the means, by the names that a table knows them by."""
    means: dict[str, float] = {}
    for split, env in envs.items():
        returns = np.asarray((scores := _play(policy, *env, seed, options)).returns)
        label = split.replace("/", " ")
        spread = f"(std {returns.std():.2f}) over {len(returns)} episodes"
        print(f"{label}return {returns.mean():.2f} {spread}")
        for name, x in getattr(scores, "agent_returns", {}).items():
            print(f"{label}return of {plain(name)} {x.mean():.2f}")
        for name, x in getattr(scores, "info", {}).items():
            print(f"{label}info/{plain(name)} {x.mean():.4g}")
        means |= {split + name: float(x) for name, x in evaluation.means_of(scores).items()}
    return means


def _play(policy: Policy, env: str, env_options: Any, seed: int, options: dict[str, Any]) -> Any:
    key = evaluation.scoring_key(seed)
    return evaluation.evaluate(policy, env, key, env_options=env_options, **options)
