"""A physics-informed network solves Burgers' equation, u_t + u u_x = ν u_xx, from u(0, x) = -sin πx, u(t, ±1) = 0."""

import numpy as np
import sympy as sp

import symnet as sn
from benchmarks.families.results import under

VISCOSITY = 0.01 / np.pi


def solver(hidden, viscosity, dtype=None, params=None):
    """Each of the three terms has its own points."""
    network = sn.nn.MLP([2, *hidden, 1], sp.tanh, init="glorot")
    t, x, x0, t1, x1 = map(sn.Input, ("t", "x", "x_0", "t_b", "x_b"))

    def solution(t, x):
        return network(sn.stack([2 * t - 1, x]))[0]

    u = sn.define("u", solution(t, x))
    residual = sn.define("r", sp.diff(u, t) + u * sp.diff(u, x) - viscosity * sp.diff(u, x, 2))
    terms = {
        "equation": residual**2,
        "start": 10 * (solution(0, x0) + sp.sin(sp.pi * x0)) ** 2,
        "walls": 10 * solution(t1, x1) ** 2,
    }
    return sn.compile(terms, output=u, dtype=dtype, params=params)


def points(inside, edge):
    """Half of those inside lie near x = 0, where the solution steepens."""
    rng = np.random.default_rng(0)
    x = np.where(np.arange(inside) % 2, rng.uniform(-1, 1, inside), rng.laplace(0, 0.05, inside))
    return {
        "t": rng.uniform(0, 1, inside),
        "x": x,
        "x_0": np.linspace(-1, 1, edge),
        "t_b": np.linspace(0, 1, edge),
        "x_b": np.resize([-1, 1], edge),
    }


def exact(t, x, viscosity):
    """The Cole-Hopf solution, whose two integrals against a Gaussian are taken by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(150)
    angles = np.pi * (x[:, None] - np.sqrt(4 * viscosity * t)[:, None] * nodes)
    heat = np.exp(-np.cos(angles) / (2 * np.pi * viscosity))
    return -(np.sin(angles) * heat) @ weights / (heat @ weights)


def relative_error(model, viscosity):
    t, x = (axis.ravel() for axis in np.meshgrid(np.linspace(0, 1, 101), np.linspace(-1, 1, 256)))
    wanted = exact(t, x, viscosity)
    return np.linalg.norm(model.predict({"t": t, "x": x}) - wanted) / np.linalg.norm(wanted)


def run():
    hidden, data = [16] * 6, points(8192, 256)
    model = solver(hidden, VISCOSITY)
    # With Adam's usual 0.999, the error varies sixfold from seed to seed.
    optimizer = sn.Adam(sn.optim.cosine_decay(5e-3, steps=2000 * 8192 // 256), betas=(0.9, 0.99))
    model.fit(data, optimizer=optimizer, epochs=2000, batch_size=256, progress=False)
    yield under("Relative L2 error after Adam", relative_error(model, VISCOSITY), 1e-2)

    model = solver(hidden, VISCOSITY, "float64", model.params)  # A line search needs more digits of the loss.
    model.fit(data, optimizer=sn.LBFGS(), epochs=3000, progress=False)
    yield under("Relative L2 error after L-BFGS too", relative_error(model, VISCOSITY), 2e-3)
