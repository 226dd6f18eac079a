"""GCN and GAT classify the papers of the Cora citation graph, with the settings of their authors.

The whole graph is one example. Training, validation and test differ only in which nodes they ask about.
"""

import numpy as np
import sympy as sp

import symnet as sn
from benchmarks.families.datasets import cora
from benchmarks.families.results import at_least


def gcn(features, classes):
    """The layers, the rate of dropout before each, and the penalty."""
    layers = [sn.nn.GCN(1, features, 16, sn.nn.relu), sn.nn.GCN(2, 16, classes)]
    return layers, 0.5, 5e-4 / 2 * sn.nn.l2(layers[0].weight)


def gat(features, classes):
    layers = [sn.nn.GAT(1, features, 8, 8, sn.nn.elu, dropout=0.6), sn.nn.GAT(2, 64, classes, dropout=0.6)]
    return layers, 0.6, 5e-4 / 2 * sn.nn.l2(*layers[0].params, *layers[1].params)


def node_classifier(network, features, classes, seed=0):
    nodes, edges, asked = sp.symbols("N E K")
    senders, receivers = sn.Input("senders", edges, dtype=int), sn.Input("receivers", edges, dtype=int)
    chosen, y = sn.Input("chosen", asked, dtype=int), sn.Input("y", asked, dtype=int)
    layers, rate, penalty = network(features, classes)
    h = sn.Input("x", nodes, features)
    for layer in layers:
        h = layer(sn.nn.dropout(h, rate), senders, receivers)
    loss = sn.nn.cross_entropy(h[chosen], y, "mean") + penalty
    return sn.compile(loss, output=sn.argmax(h[chosen], axis=1), seed=seed)


def splits(graph):
    """The data for training, validation and test."""
    senders, receivers = np.concatenate([graph["edges"], graph["edges"][:, ::-1]]).T
    x = (graph["x"] / graph["x"].sum(axis=1, keepdims=True)).astype(np.float32)
    whole = {"x": x, "senders": senders, "receivers": receivers}
    return [whole | {"chosen": graph[part], "y": graph["y"][graph[part]]} for part in ("train", "val", "test")]


def trained_accuracy(network, graph, lr, epochs, seed):
    """On the test nodes, after the epoch with the lowest validation loss."""
    train, validation, test = splits(graph)
    model = node_classifier(network, graph["x"].shape[1], int(graph["y"].max()) + 1, seed)
    model.fit(train, optimizer=sn.Adam(lr), epochs=epochs, validation=validation, patience=100, progress=False)
    return np.mean(model.predict(test) == test["y"])


def run():
    graph = cora()
    for name, network, lr, epochs, target in ("GCN", gcn, 0.01, 200, 0.81), ("GAT", gat, 0.005, 1000, 0.82):
        accuracies = [trained_accuracy(network, graph, lr, epochs, seed) for seed in range(5)]
        yield at_least(f"{name}: Cora, mean test accuracy of 5 seeds", np.mean(accuracies), target)
