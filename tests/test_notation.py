"""What a derivation says, and how it is written."""

import inspect
import pickle
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
import sympy as sp

import symnet as sn
from symnet import nn
from symnet.autodiff import gradients, prepare
from symnet.frontend import lift
from symnet.ir import FUNCTIONS, build, evaluate, find_nodes, legacy, ops, substitute, topological_sort
from symnet.ir.functions.stable import STAND_INS
from symnet.ir.node import OP_TYPES
from symnet.printing import Derivation, RewriteLog, describe, forms
from symnet.printing.spelling import spell
from symnet.printing.textbook import textbook
from tests.random_graphs import random_graph
from tests.test_notation_values import MODELS, PRELUS, anonymous, derive, mlp

NAMES = [
    *("W^{(1)}", r"\alpha", "theta", "layer_1_w", "50%", "a&b", "x_1_2", "x_1", "x", "x1", "alpha", "α", "ŷ", "y'"),
    *('say "a"', "it's", "two\nlines", r"\input{x}", "</script>", "<img src=x>", "$", "$$", "{", "}", "#", "~^", "\\"),
    *(
        "a_",
        "a^",
        "a_{",
        "a^b^c",
        r"a_{\input{x}}",
        r"\hat{\def}",
        "a+b",
        "2",
        " ",
        "\x00",
        "L",
        "e",
        "i",
        "u",
        "w" * 200,
    ),
    *("权重", "é", "🙂", "delta", "sigma"),
]


def lines(loss, *outputs, expand=True):
    return [line.strip() for line in derive(loss, *outputs)[0].text(expand).splitlines() if line]


def named_oddly():
    return sum(sn.sum(sn.define(name + "_", sn.sigmoid(sn.Param(name, 2))) ** 3) for name in NAMES)


def test_backpropagation_reads_as_in_a_textbook():
    assert lines(mlp()) == [
        "z^(1) = W^(1) x + b^(1)",
        "a^(1) = tanh(z^(1))",
        "z^(2) = W^(2) a^(1) + b^(2)",
        "p = softmax(z^(2))",
        "L = −log(p[y])",
        "δ^(2) = p − e_y",
        "∂L/∂W^(2) = δ^(2) a^(1)ᵀ",
        "∂L/∂b^(2) = δ^(2)",
        "δ^(1) = (1 − a^(1)²) ⊙ (W^(2)ᵀ δ^(2))",
        "∂L/∂W^(1) = δ^(1) xᵀ",
        "∂L/∂b^(1) = δ^(1)",
    ]


@pytest.mark.parametrize(
    ("activation", "slope"),
    [
        (nn.sigmoid, "a^(1) ⊙ (1 − a^(1))"),
        (lambda z: 1 / (1 + sp.exp(-z)), "a^(1) ⊙ (1 − a^(1))"),
        (nn.softplus, "σ(z^(1))"),
        (lambda z: sp.log(1 + sp.exp(z)), "σ(z^(1))"),
        (nn.relu, "𝟙[z^(1) > 0]"),
        (lambda z: sp.Max(z, 0), "𝟙_½[z^(1) > 0]"),
        (lambda z: sp.Max(-1, sp.Min(1, z)), "𝟙_½[z^(1) > −1] ⊙ 𝟙_½[z^(1) < 1]"),
        (lambda z: sp.Piecewise((-1, z <= -1), (1, z >= 1), (z, True)), "𝟙[−1 < z^(1) < 1]"),
        (nn.gelu, "(Φ(z^(1)) + z^(1) ⊙ φ(z^(1)))"),
        (nn.elu, "{1 if z^(1) > 0; exp(z^(1)) otherwise}"),
    ],
)
def test_slopes(activation, slope):
    assert f"δ^(1) = {slope} ⊙ (W^(2)ᵀ δ^(2))" in lines(mlp(activation))
    folded = lines(mlp(activation), expand=False)
    assert "δ^(1) = f′(z^(1)) ⊙ (W^(2)ᵀ δ^(2))" in folded
    assert sum(line.startswith("f(") for line in folded) == 1


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("logistic_regression", ["ŷ = 1/(1 + exp(−z))", "δ = ŷ − y", "∂L/∂w = δ x"]),
        ("rnn", ["h[−1] = 0", "z[t] = W h[t−1] + U x[t] + b", "∂L/∂W = ∑_t δ[t] h[t−1]ᵀ", "∂L/∂b = ∑_t δ[t]"]),
        ("attention", ["S = Q Kᵀ/√3", "A = softmax_rows(S)", "δ^V = Aᵀ δ^O"]),
        ("convolution", ["z[i, j, k] = ∑_{l,n,p} K[i, l, n, p] x[l, j+n, k+p]", "o = W flatten(c)"]),
        ("gcn", ["δ^(2)[i] = softmax(z^(2)[i]) − e_{y[i]}"]),
        ("pinn", ["z = W [x; t] + b", "r = ∂u/∂t + u (∂u/∂x) − (∂²u/∂x²)/100"]),
    ],
)
def test_families(model, expected):
    assert set(expected) <= set(lines(MODELS[model]()))


@pytest.mark.parametrize("model", PRELUS)
def test_an_array_of_slopes_is_a_second_argument(model):
    text = "\n".join(lines(MODELS[model](), expand=False))
    assert "f′(z" in text and re.search(r"f\((.), c\) = \{\1 if \1 > 0; c \1 otherwise\}", text)


def test_a_layer_that_is_called_twice_has_a_delta_for_each_call():
    layer = nn.Dense("", 3, 3, nn.tanh)
    model = sn.compile(nn.l2(layer(layer(sn.Input("x", 3)))))
    for line in ("a_(2) = tanh(z_(2))", "δ = (1 − a²) ⊙ (Wᵀ δ_(2))", "∂L/∂W = δ_(2) aᵀ + δ xᵀ"):
        assert line in model.text()
    assert "δ_(2) = 2 f′(z_(2)) ⊙ a_(2)" in model.text(expand=False)


def test_an_unnamed_prediction_keeps_its_symbol_in_the_gradient():
    w, x, y = sp.symbols("w x y")
    p = 1 / (1 + sp.exp(-w * x))
    assert "∂L/∂w = (u^(1) − y) x" in sn.compile(-y * sp.log(p) - (1 - y) * sp.log(1 - p), params=[w]).text()


def test_a_curve_has_the_very_gradients_that_sympy_finds():
    a, k, t, y = sp.symbols("a k t y")
    loss = (a * sp.exp(-k * t) - y) ** 2
    model = sn.compile(loss, params=[a, k])
    assert [model.gradients[a], model.gradients[k]] == [sp.diff(loss, a), sp.diff(loss, k)]


def test_a_maximum_in_a_loop_has_one_step():
    cell = nn.RNN("", 3, 3, activation=lambda z: sp.Max(z, 0))
    [delta] = [line for line in lines(nn.l2(cell(sn.Input("x", 5, 3))[1])) if line.startswith("δ[t]")]
    assert delta == "δ[t] = 𝟙_½[z[t] > 0] ⊙ g^(1)[t+1]"


def test_terms_outputs_and_symbolic_sizes():
    w, xs = sn.Param("w"), sn.Input("x", sp.Symbol("T"))
    last, _ = sn.scan(lambda h, x: (sn.define("h_t", sn.tanh(w * h + x)), None), 0.0, xs)
    declared = [lift(last**2), lift(w**4), lift(2 * last)]
    loss, found = gradients(declared[0] + declared[1], [lift(w)], printable=True)
    text = Derivation(loss, {lift(w): found[0]}, declared[2:], declared, ["fit", "penalty"]).text()
    for line in ("h[t] = tanh(w h[t−1] + x[t]),   t = 0, …, T − 1", "ŷ = 2 h[T−1]", "L = L_fit + L_penalty"):
        assert line in text
    assert Derivation(None, {}, [lift(sn.exp(w))]).text() == "ŷ = exp(w)"


@pytest.mark.parametrize("name", [sn.define, anonymous])
def test_a_deep_network_has_short_lines(name):
    text = lines(mlp(sp.tanh, (3,) * 401, name))
    assert max(map(len, text)) < 70
    assert 3 * 400 <= len(text) <= 5 * 400 + 1


def test_unnamed_residual_blocks_do_not_swell():
    h, w = sn.Input("x"), sn.Param("w")
    for _ in range(200):
        h = h + sn.tanh(w * h)
    text = lines(h**2)
    assert max(map(len, text)) < 200 and len(text) < 5 * 200


@pytest.mark.parametrize("model", [*MODELS.values(), named_oddly], ids=[*MODELS, "names"])
def test_each_symbol_has_one_meaning_and_a_definition(model):
    derivation, _ = derive(model())
    sheet, equations = derivation._sheet(True), derivation.equations()
    leaves = [symbol.name for symbol in sheet.leaves.values()]
    defined = [eq.lhs.args[0] if isinstance(eq.lhs, forms.Element | forms.Call) else eq.lhs for eq in equations]
    starts = {symbol.name for symbol in sheet.states.values()}
    symbols = [*leaves, *starts, *(name for name in defined if name not in starts)]
    for printer in (str, sp.latex):
        assert len(set(map(printer, symbols))) == len(symbols)
    for eq in equations:
        parts = list(sp.preorder_traversal(eq.rhs))
        bound = {index for big in parts if isinstance(big, forms.Big) for index, _, _ in big.args[2]}
        functions = {call.args[0] for call in parts if isinstance(call, forms.Call)}
        assert eq.rhs.free_symbols <= {*symbols, *eq.lhs.free_symbols, *bound, *functions}
        assert not bound & set(symbols) and not functions & set(leaves)
        assert all(str(f).isascii() or f in defined for f in functions)


def test_the_users_letters_displace_the_usual_ones():
    x, pi, sigma, e = sn.Input("x", 3), sn.Param("pi"), sn.Param("sigma"), sn.Param("e", 3)
    text = "\n".join(lines(nn.cross_entropy(e * nn.sigmoid(sigma * x), sn.Input("y", dtype=int)) + pi * sp.pi))
    assert "sigmoid(σ x)" in text and "onehot(y)" in text and "3.14159 π" in text


def test_equations_are_sympy():
    derivation, graphs = derive(mlp())
    equation = derivation.equations()[8]
    assert type(equation) is sp.Eq
    assert str(equation) == "Eq(δ^(1), (1 − a^(1)²) ⊙ (W^(2)ᵀ δ^(2)))"
    assert sp.pretty(equation, use_unicode=True) == "δ^(1) = (1 − a^(1)²) ⊙ (W^(2)ᵀ δ^(2))"
    assert sp.latex(equation) == r"\delta^{(1)} = (1 - (a^{(1)})^{2}) \odot (W^{(2)\top} \, \delta^{(2)})"
    assert pickle.loads(pickle.dumps(equation)) == equation
    gradient = derivation.gradient(next(param for param in graphs if param.op.name == "W^{(1)}"))
    assert isinstance(gradient, sp.Expr)
    assert sorted(map(str, gradient.free_symbols)) == ["x", "δ^(1)"]


def plainly(loss, params):
    """The derivation of a plain sympy loss, and the leaf of each parameter."""
    node = lift(loss)
    roles = {
        x: OP_TYPES["param" if x.legacy_attr in params else "input"](x.op.name, x.shape, symbol=x.legacy_attr)()
        for x in find_nodes([node], ops.Placeholder)
    }
    [node] = substitute([build.reshape(node, ())], roles)
    leaves = {leaf.legacy_attr.symbol: leaf for leaf in roles.values()}
    prepared, found = gradients(node, [leaves[param] for param in params], printable=True)
    return Derivation(prepared, dict(zip(map(leaves.get, params), found)), (), [node]), leaves


a, k, t, y = sp.symbols("a k t y", real=True)


@pytest.mark.parametrize(
    "loss",
    [
        (a * sp.exp(-k * t) - y) ** 2,
        sp.log(1 + sp.exp(a * t + k)) - y * sp.log(sp.tanh(a * k)),
        sp.Piecewise((a**3, t < 1), (k * a, True)) + sp.Max(a, k) * sp.Abs(a - y),
        sp.sqrt(a**2 + k**2) * sp.erf(a * t) + t**k + sp.loggamma(a),
        sp.log(sp.exp(a) + sp.exp(k) + sp.exp(t)) * y,
    ],
)
def test_gradients_of_plain_formulas_are_plain(loss):
    derivation, leaves = plainly(loss, [a, k])
    point = {a: 0.7, k: 1.3, t: 0.4, y: 2.0}
    values = dict(point)
    for equation in derivation.equations():
        if equation.lhs.is_Symbol or isinstance(equation.lhs, forms.Partial):
            values[equation.lhs] = float(equation.rhs.subs(values))
    for param in (a, k):
        gradient, expected = derivation.gradient(leaves[param]), float(loss.diff(param).subs(point))
        assert gradient.free_symbols <= set(point) and not gradient.has(forms.Form)
        assert float(gradient.subs(point)) == pytest.approx(expected)
        assert sp.lambdify(list(point), gradient, "mpmath")(*point.values()) == pytest.approx(expected)
        assert values[forms.Partial(derivation._sheet(True).loss, param)] == pytest.approx(expected)


W, V = sp.MatrixSymbol("W", 3, 4), sp.MatrixSymbol("V", 2, 3)
X, Y = sp.MatrixSymbol("x", 4, 1), sp.MatrixSymbol("y", 2, 1)
ERROR = V * (W * X).applyfunc(sp.tanh) - Y


@pytest.mark.parametrize(
    "loss",
    [
        sp.Trace(ERROR.T * ERROR),
        ERROR.T * ERROR,
        sp.Trace(W * W.T * V.T * V) + sp.Trace(V * V.T) ** 2,
        sp.log((V * W * X).applyfunc(sp.exp)[0, 0] + sp.Trace(sp.HadamardProduct(W, W) * W.T)),
    ],
)
def test_gradients_of_matrix_symbols_are_matrix_expressions(loss):
    derivation, leaves = plainly(loss, [W, V])
    rng = np.random.default_rng(0)
    values = {symbol: rng.normal(size=leaf.shape) for symbol, leaf in leaves.items()}
    for param in (W, V):
        gradient = derivation.gradient(leaves[param])
        assert isinstance(gradient, sp.MatrixExpr) and gradient.shape == param.shape
        found = gradient.subs({symbol: sp.ImmutableMatrix(x) for symbol, x in values.items()}).doit().as_explicit()
        [expected] = evaluate([derivation._gradients[leaves[param]]], {leaves[s]: x for s, x in values.items()})
        np.testing.assert_allclose(np.array(found.doit(), float), expected, rtol=1e-9)


def test_a_matrix_and_its_transpose_are_one_value():
    error = (W * X).applyfunc(sp.tanh) - sp.MatrixSymbol("y", 3, 1)
    for loss in (sp.Trace(error.T * error), sp.Trace(error * error.T), error.T * error):
        text = sn.compile(loss, params=[W]).text()
        assert text.count("tanh(W x)") == text.count("tanh") == 1
        assert text.endswith("∂L/∂W = 2 ((u^(1) − y) ⊙ (1 − u^(1)²)) xᵀ")


@pytest.mark.parametrize("name", STAND_INS)
def test_respellings_keep_the_value(name):
    row = STAND_INS[name]
    operands = [ops.Input("x")() for _ in inspect.signature(row.formula).parameters]
    values = dict(zip(operands, (-0.3 if name in ("log1mexp", "log_complement") else 0.3, 0.6, 0.9)))
    [respelled] = textbook([legacy.apply(name, *operands)])
    assert not {node.legacy_attr for node in find_nodes([respelled], ops.Elementwise)} & set(STAND_INS)
    expected = row.formula(*map(sp.Float, values.values()))
    assert evaluate([respelled], values)[0] == pytest.approx(
        float(bool(expected) if row.result == "bool" else expected)
    )


def test_guards_that_only_say_where_an_adjoint_reaches_are_not_shown():
    nodes, edges, labelled = sp.symbols("N E M")
    senders, receivers, known = (sn.Input(name, size, dtype=int) for name, size in zip("srk", (edges, edges, labelled)))
    z = sn.nn.GAT(1, 5, 3)(sn.Input("X", nodes, 5), senders, receivers)
    moves, scores = sn.Param("A", 3, 3), sn.Input("e", nodes, 3)
    paths, _ = sn.scan(lambda a, e: (sn.logsumexp(a[:, None] + moves, 0) + e, None), scores[0], scores[1:])
    for loss in (sn.nn.cross_entropy(z[known], sn.Input("y", labelled, dtype=int)), sn.logsumexp(paths)):
        assert "𝟙" not in sn.compile(loss).text()


def test_the_branch_for_the_leader_of_a_softmax_is_not_shown():
    p = sn.define("p", sn.softmax(sn.Param("z", 3)))
    for loss in (-sp.log(1 - p[0]), -sn.sum(sp.log(1 - p))):
        assert not set("𝟙∞<>≤") & set(sn.compile(loss).text())


def test_a_slope_has_no_arithmetic_left_in_its_powers():
    x, k = sp.symbols("x k")
    assert sn.compile(x**4 / (k**4 + x**4), params=[k]).text().endswith("−4 x⁴ k³/(x⁴ + k⁴)²")
    assert sn.compile(1 / (1 + k / x), params=[k]).text().endswith("−x/(x + k)²")


def test_every_function_is_known_to_readers_or_respelled():
    known = """add sub mul div neg abs max min sign floor ceil mod pow sqrt exp log sigmoid softplus tanh erf erfc
    normal_cdf normal_pdf sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh gamma loggamma polygamma
    lt le eq ne and or not where stop_gradient int mix unit"""
    assert set(FUNCTIONS) - set(STAND_INS) <= set(known.split())


@pytest.mark.parametrize(
    ("name", "tex", "plain"),
    [
        ("W^{(1)}", "W^{(1)}", "W^(1)"),
        (r"\alpha", r"\alpha", "α"),
        ("theta_0", r"\theta_{0}", "θ_0"),
        ("layer_1_w", r"\mathrm{layer}_{1,w}", "layer_{1,w}"),
        ("x_1_2", "x_{1,2}", "x_{1,2}"),
        ("ŷ", r"\hat{y}", "ŷ"),
        (r"\hat y_t", r"\hat{y}_{t}", "ŷ_t"),
        ("50%", r"{\text{50}\%}", '"50%"'),
        ("权重", r"{\text{权重}}", "权重"),
        (r"\input{x}", r"{{\backslash}\text{input}\{\text{x}\}}", r'"\input{x}"'),
    ],
)
def test_spelling(name, tex, plain):
    assert (spell(name).tex, spell(name).plain) == (tex, plain)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_pdflatex_takes_every_derivation(tmp_path):
    blocks = [derive(model())[0].latex() for model in MODELS.values()]
    blocks += [derive(mlp())[0].latex(expand=False), derive(named_oddly())[0].latex(ascii=True)]
    body = "\n".join(rf"\[{block}\]" for block in blocks)
    (tmp_path / "all.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{amsmath}}\begin{{document}}{body}\end{{document}}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "all.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", timeout=120)
    assert result.returncode == 0, result.stdout[-1000:]
    assert "Missing character" not in (tmp_path / "all.log").read_text(errors="replace")


@pytest.mark.parametrize(
    "model", [named_oddly, *map(MODELS.get, ["relu", "lstm", "strided", "transformer", "branches"])]
)
def test_the_page_is_inert_and_complete(model):
    derivation, source = derive(model())[0], "if x < 1 & y:  # </pre><script>"
    root = ElementTree.fromstring(derivation.page(source))
    elements = [(element.tag.rpartition("}")[2], element) for element in root.iter()]
    tags = [tag for tag, _ in elements]
    assert not {"script", "img", "link", "a"} & set(tags)
    assert root.find(".//pre").text == source
    assert tags.count("math") == 2 * len(derivation.equations()) + len(derivation._sheet(True).leaves)
    assert tags.count("rect") > len(derivation._sheet(True).leaves)
    for tag, element in elements:
        if tag in ("mi", "mo", "mn"):  # What the converter does not understand ends up in these.
            assert len(element) == 0 and not re.match(r"\\\w", element.text or "")


def test_describe_stops_at_names():
    loss = lift(mlp())
    named = {node.op.name: node for node in find_nodes([loss], ops.Label)}
    assert describe(loss) == "−log(p[y])"
    assert describe(named["z^{(2)}"]) == "z^(2) = W^(2) a^(1) + b^(2)"
    assert describe(lift(sn.conv2d(sn.Input("x", 1, 5, 5), sn.Param("K", 1, 1, 2, 2)))) == (
        "[i, j] ↦ ∑_{k,l} K[k, l] x[i+k, j+l]"
    )
    assert describe(lift(sn.Input("two\nlines") + 1)) == r'"two\nlines" + 1'
    h = sn.Input("x")
    for _ in range(2000):
        h = h + sn.tanh(h)
    assert "…" in describe(lift(h)) and len(describe(lift(h))) < 300


@pytest.mark.parametrize("seed", range(8))
def test_describe_takes_any_node(seed):
    graph = random_graph(seed, steps=6, draws=True)
    loss, found = gradients(graph.loss, graph.params, printable=True)
    for node in topological_sort([build.batch_mean(loss), *found]):
        assert len(describe(node).splitlines()) == 1
    assert "∂L/∂" in Derivation(loss, dict(zip(graph.params, found)), (), [graph.loss]).text()


def test_the_rewrite_log():
    steps = []
    prepare([lift(sp.log(1 + sp.exp(sn.Input("x"))))], steps)
    log = repr(RewriteLog(steps))
    assert log.startswith(f"1. {steps[0].rule}\n     log(")
    assert log.endswith("→ softplus(x)")


def test_each_step_of_the_rewrite_log_shows_a_change():
    rows = repr(sn.compile(MODELS["logistic_regression"]() + sn.exp(sn.Param("c")) - 1).rewrites).splitlines()
    assert any("logistic_loss(z, y)" in after for after in rows[2::3])
    assert all(before[5:] != after[5:] for before, after in zip(rows[1::3], rows[2::3], strict=True))
