"""One of two hosts, each with two devices and a disk of its own. Run by `test_hosts.py`."""

import dataclasses
import json
import signal
import sys
from pathlib import Path

import jax

import jaxrl
from jaxrl.runs import job
from jaxrl.runs.process import cluster
from tests.hosted import Probe
from tests.quickly import draw_natively

SHARED = {
    "total_steps": 4 * 8 * 24,
    "num_envs": 8,
    "rollout_length": 24,
    "hidden_sizes": (8,),
    "normalize_observations": True,
}
REPLAY = SHARED | {"warm_up_steps": 0, "buffer_size": 3 * 8 * 24, "num_devices": 4}
SHARED |= {"normalize_returns": True}
CONFIGS = {
    "compiled": jaxrl.ppo.Config(num_epochs=1, num_minibatches=1, test_env="same", **SHARED),
    "replay": jaxrl.dqn.Config(prioritized=True, num_batches=4, **REPLAY),
    "host": jaxrl.a2c.Config(**SHARED),
    "host, lagged": jaxrl.impala.Config(test_env="same", **SHARED),
}


def fit(name, folder, seeds, **changes):
    env = (lambda: Probe(log=seeds)) if "host" in name else None
    return jaxrl.fit(dataclasses.replace(CONFIGS[name], **changes), folder / name, env=env)


def in_small_pieces(send):
    def checked(x):
        assert x.nbytes <= cluster._MESSAGE_BYTES
        return send(x)

    return checked


def main(coordinator, index, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    cluster.join(coordinator, 2, index)
    cluster._PIECE_BYTES = 512
    exchanges = cluster.multihost_utils
    for name in ("process_allgather", "broadcast_one_to_all"):
        setattr(exchanges, name, in_small_pieces(getattr(exchanges, name)))
    seen, take = {"seeds": [], "errors": [], "exit_codes": []}, job.Job._take

    def take_and_stop_host_1(self, *given):
        row = take(self, *given)
        seen["stopped_at"], seen["cache"] = self.now.step, jax.config.jax_compilation_cache_dir
        if index == 1 and self.now.step == 2 * 8 * 24:
            signal.raise_signal(signal.SIGTERM)
        return row

    job.Job._take = take_and_stop_host_1
    for name in ("replay", "compiled"):
        try:
            fit(name, folder, [], num_devices=4)
        except SystemExit as leaving:
            seen["exit_codes"].append(leaving.code)
    job.Job._take = take

    for name in CONFIGS:
        result = fit(name, folder, seen["seeds"] if name == "host" else [], num_devices=4)
        seen[name] = [x.tolist() for x in jax.tree.leaves(result.policy)]
    for changes in ({"gamma": 0.5}, {"seed": index}, {"num_devices": 3, "num_envs": 6}):
        try:
            fit("host", folder, [], **{"num_devices": 4} | changes)
        except jaxrl.ConfigError as error:
            seen["errors"].append(str(error))
    print(json.dumps(seen))


if __name__ == "__main__":
    draw_natively()
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
