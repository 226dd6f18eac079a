"""The four rate constants of the Lotka-Volterra equations, from noisy counts, through Runge-Kutta steps in a loop."""

import numpy as np
import sympy as sp
from scipy.integrate import solve_ivp

import symnet as sn
from benchmarks.families.results import under

RATES = {"alpha": 1.1, "beta": 0.4, "gamma": 0.8, "delta": 0.2}


def slopes(y, alpha, beta, gamma, delta):
    prey, predators = y
    return [alpha * prey - beta * prey * predators, delta * prey * predators - gamma * predators]


def rate_finder():
    """One example is one experiment: a known start, and both populations at each time."""
    rates, count = sp.symbols(list(RATES), positive=True), sp.Symbol("n")
    start, times, seen = sn.Input("start", 2), sn.Input("times", count, shared=True), sn.Input("seen", count, 2)
    path = sn.nn.odeint(lambda y, _: sn.stack(slopes(y, *rates)), start, times, substeps=2)
    return sn.compile(sn.nn.mse(path, seen), output=path, params=dict.fromkeys(rates, 0.5))


def experiments(rows, noise):
    """SciPy solves these, by another method."""
    rng, times = np.random.default_rng(0), np.linspace(0, 5, 26)
    starts = rng.uniform(1, 6, (rows, 2))
    paths = [
        solve_ivp(lambda _, y: slopes(y, **RATES), (0, 5), start, "DOP853", times, rtol=1e-10, atol=1e-10).y.T
        for start in starts
    ]
    return {"start": starts, "times": times, "seen": rng.normal(paths, noise)}


def worst_error(model):
    return np.max([abs(model.params[name] / rate - 1) for name, rate in RATES.items()])


def run():
    model = rate_finder()
    model.fit(experiments(16, noise=0.1), optimizer=sn.Adam(0.02), epochs=1000, progress=False)
    yield under("Lotka-Volterra, noise of 0.1: worst error of 4 rates", worst_error(model), 0.01, ".2%")
