"""Pure functions on arrays. Lengths are micrometres, powers milliwatts, angles radians.

Functions named `plan_*` run once on the host, in float64, and return a pytree of tables. Everything that
takes such a pytree works under `jit`, `grad`, `vmap` and `pmap`.
"""
