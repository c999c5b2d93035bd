"""Time the Möbius transform, Shapley values and Banzhaf values against peers.

    pip install shapiq tucoopy shapley-numba nshap coopgame-py
    OMP_NUM_THREADS=1 python benchmarks/mobius.py

Each peer gets the game in its own format, as a table or a look-up in one, and its answer is
checked against pqeid's. A peer is skipped at sizes where it would take minutes.
"""

import argparse
import math
import tracemalloc
from functools import partial

import coopgame
import nshap
import numba
import numpy as np
import shapiq
import shapley_numba
from tucoopy.transforms.mobius import mobius_transform

import pqeid
from pqeid.reproduce.report import Report, measure_best_times
from pqeid.tables import count_units, to_mask


@shapley_numba.numba_game([("values", numba.float64[:])])
class NumbaTable:
    def __init__(self, values):
        self.values = values

    def value(self, subset):  # shapley-numba requires this name.
        mask = 0
        for unit in range(len(subset)):
            mask += subset[unit] << unit
        return self.values[mask]


def compute_mobius_loop(values):
    """The paper's method."""
    out = list(values)
    for unit in range(count_units(values)):
        bit = 1 << unit
        for mask in range(len(out)):
            if mask & bit:
                out[mask] -= out[mask ^ bit]
    return out


def compute_mobius_butterfly(values):
    out = values.copy()
    for unit in range(count_units(values)):
        halves = out.reshape(-1, 2, 1 << unit)
        halves[:, 1] -= halves[:, 0]
    return out


# An adapter maps a table to a function to time, and one that reads its result's last entry.
def wrap_function(function, convert=np.asarray):
    return lambda values: (partial(function, convert(values)), lambda result: result[-1])


def wrap_shapiq(index):
    def prepare_job(values):
        units = count_units(values)
        last = tuple(range(units)) if index == "Moebius" else (units - 1,)

        def compute_index():
            peer = shapiq.ExactComputer(lambda kept: values[kept @ (1 << np.arange(units))], units)
            return peer(index, len(last))

        return compute_index, lambda result: result[last]

    return prepare_job


def prepare_nshap_mobius(values):
    units = count_units(values)
    job = partial(nshap.moebius_transform, np.zeros(units), lambda _, s: values[to_mask(s)])
    return job, lambda result: result[tuple(range(units))]


def prepare_numba_mobius(values):
    job = partial(shapley_numba.harsanyi.HarsanyiDividends, NumbaTable(values), count_units(values))
    return job, lambda result: result.result_map[len(values) - 1]


def prepare_numba_shapley(values):
    job = partial(shapley_numba.shapley.shapley, NumbaTable(values), count_units(values))
    return job, lambda result: result[-1]


def to_coopgame(values):
    return coopgame.Game(values[1:].tolist())


# For each function: the other implementations, each with its maximum number of units.
IMPLEMENTATIONS = {
    pqeid.mobius: {
        "Python loop": (wrap_function(compute_mobius_loop, np.ndarray.tolist), 20),
        "NumPy butterfly": (wrap_function(compute_mobius_butterfly), 24),
        "tucoopy numpy": (wrap_function(partial(mobius_transform, backend="numpy")), 20),
        "tucoopy python": (
            wrap_function(partial(mobius_transform, backend="python"), np.ndarray.tolist),
            16,
        ),
        "shapley-numba": (prepare_numba_mobius, 12),
        "shapiq": (wrap_shapiq("Moebius"), 12),
        "nshap": (prepare_nshap_mobius, 12),
    },
    pqeid.shapley: {
        "coopgame-py": (wrap_function(coopgame.shapley, to_coopgame), 20),
        "shapley-numba": (prepare_numba_shapley, 20),
        "shapiq": (wrap_shapiq("SV"), 12),
    },
    pqeid.banzhaf: {
        "coopgame-py": (wrap_function(coopgame.banzhaf, to_coopgame), 20),
        "shapiq": (wrap_shapiq("BV"), 12),
    },
}


def create_random_game(units):
    values = np.random.default_rng(units).normal(size=1 << units)
    return values - values[0]


def compare_implementations(function, implementations, sizes, repeats):
    rows = {}
    for units in sizes:
        values = create_random_game(units)
        jobs = {"pqeid": partial(function, values)}
        for name, (prepare_job, limit) in implementations.items():
            if units <= limit:
                jobs[name], get_last_entry = prepare_job(values)
                np.testing.assert_allclose(
                    get_last_entry(jobs[name]()), function(values)[-1], atol=1e-8
                )
        times = measure_best_times(jobs, repeats)
        ratios = [times.get(name, math.nan) / times["pqeid"] for name in implementations]
        rows[str(units)] = (1e6 * times["pqeid"], *ratios)
    title = f"{function.__name__}: pqeid's time, and each peer's as a multiple of it"
    return Report(
        title, ("pqeid, µs", *implementations), rows, {}, [",.1f"] * (1 + len(implementations))
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--units", type=int, nargs="+", default=[1, 2, 4, 6, 8, 10, 12, 16, 20, 24])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    for function, implementations in IMPLEMENTATIONS.items():
        print(
            compare_implementations(function, implementations, options.units, options.repeats),
            end="\n\n",
        )
    tracemalloc.start()
    values = create_random_game(units := max(options.units))
    tracemalloc.reset_peak()
    pqeid.mobius(values)
    peak = tracemalloc.get_traced_memory()[1] / values.nbytes
    print(f"Peak memory of mobius at {units} units, input included: {peak:.2f} tables")


if __name__ == "__main__":
    main()
