"""A training step of one 32² layer beside a plain dense 1024 × 1024 layer, and the memory of 64² planes."""

import jax
import jax.numpy as jnp
from steps import first_problem, peak_gigabytes, step_timer
from timing import report, seconds, side_by_side

import optisim


def dense_timer(batch_size):
    """Forward, and the gradients of the weights and the inputs."""
    step = jax.jit(jax.value_and_grad(lambda w, x: jnp.sum((x @ w) ** 2), argnums=(0, 1)))
    arguments = jnp.ones((1024, 1024)), jnp.ones((batch_size, 1024))
    return lambda: seconds(lambda: [jax.block_until_ready(step(*arguments)) for _ in range(15)]) / 15


def main():
    config, times = optisim.LightFieldConfig.preset("paper"), {}
    for size in (64, config.batch_size):
        ours = step_timer(first_problem(config.replace(batch_size=size)), 15)
        measured = side_by_side({"optisim": ours, "dense": dense_timer(size)}, rounds=5)
        times[f"batch {size}"] = {name: round(1e3 * time, 2) for name, time in measured.items()}
        times[f"batch {size}"]["ratio"] = round(measured["optisim"] / measured["dense"], 2)
    report(
        step_ms=times,
        peak_gb_at_64=peak_gigabytes("lightfield", "--preset", "paper", "--image-side", 64, "--epochs", 1),
    )


if __name__ == "__main__":
    main()
