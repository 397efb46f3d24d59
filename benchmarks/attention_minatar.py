"""Score the attention network beside MinAtar's own CNN, with the same steps and PPO settings."""

import argparse

from scores import scores

import jaxrl

PRESETS = {"Breakout": "ppo/breakout_attention", "Seaquest": "ppo/minatar_attention"}
CNN = {
    "network": "minatar_cnn",
    "hidden_sizes": (128,),
    "activation": "relu",
    "shared_network": True,
    "attention_width": jaxrl.ppo.Config.attention_width,
    "attention_strides": jaxrl.ppo.Config.attention_strides,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", choices=PRESETS, default=list(PRESETS))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    jaxrl.tune_cpu("ppo/breakout_attention")
    for game in args.games:
        for changes in (CNN, {}):
            config = jaxrl.load_config(PRESETS[game], **changes)
            print(game, config.network, scores(config, args.seeds).round(2), flush=True)
