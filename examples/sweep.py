"""Three learning rates on four seeds in one program, and then a figure of them."""

import jaxrl

if __name__ == "__main__":
    config = jaxrl.load_config("a2c/cartpole", total_steps=200_000)
    jaxrl.tune_cpu(config, num_runs=12)
    found = jaxrl.sweep(config, "runs/rates", seeds=4, vary={"learning_rate": [1e-4, 1e-3, 1e-2]})
    print(found)
    jaxrl.plot("runs/rates", "rates.png", smooth=3)

    best = found.members[0]
    jaxrl.export(jaxrl.load_policy(best.run_dir), "best.zip")
    print(f"return {best.score:.1f}")
