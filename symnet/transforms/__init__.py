"""Graph-to-graph transformations that are not derivatives: vmap, hoisting, decomposition and rerolling."""
