"""Graph networks. Nodes' features have shape (nodes, inputs); edge e runs from senders[e] to receivers[e]."""

from symnet.errors import ShapeError
from symnet.frontend import Tensor, arange, concat, einsum, ones, segment_softmax, segment_sum, sqrt
from symnet.frontend.tensor import Value
from symnet.nn.activations import leaky_relu, relu
from symnet.nn.feedforward import MLP, dropout
from symnet.nn.layer import Activation, Layer, linear


class GraphLayer(Layer):
    def checked_graph(self, x: Value, inputs: int, senders: Value, receivers: Value) -> tuple[Tensor, Tensor, Tensor]:
        senders = self.checked(senders, "edges")
        return self.checked(x, "nodes", inputs), senders, self.checked(receivers, *senders.shape)


class GCN(GraphLayer):
    """A graph convolution: f(D^-1/2 (A + I) D^-1/2 X Wᵀ + b). It adds the self-loops itself."""

    def __init__(self, name: str | int, inputs: int, outputs: int, activation: Activation = None) -> None:
        super().__init__(name)
        self.weight = self.param("W", outputs, inputs, init="glorot")
        self.bias = self.param("b", outputs, init=0)
        self.activation = activation

    def __call__(self, x: Value, senders: Value, receivers: Value) -> Tensor:
        x, senders, receivers = self.checked_graph(x, self.weight.shape[1], senders, receivers)
        degree = self.define("d", segment_sum(ones(receivers.shape), receivers, x.shape[0]) + 1)
        scale = (1 / sqrt(degree))[:, None]
        messages = self.define("m", scale * linear(self.weight, x))
        received = messages + segment_sum(messages[senders], receivers, x.shape[0])
        return self.activated(scale * received + self.bias, self.activation)


class GAT(GraphLayer):
    """Graph attention, with its heads side by side: (nodes, heads * outputs). It adds the self-loops itself.

    `dropout` applies to the attention weights and to the messages.
    """

    def __init__(
        self,
        name: str | int,
        inputs: int,
        outputs: int,
        heads: int = 1,
        activation: Activation = None,
        dropout: float = 0,
    ) -> None:
        super().__init__(name)
        self.weight = self.param("W", heads * outputs, inputs, init="glorot")
        self.sending = self.param("u", heads, outputs, init="glorot")
        self.receiving = self.param("v", heads, outputs, init="glorot")
        self.bias = self.param("b", heads * outputs, init=0)
        self.activation, self.rate = activation, dropout

    def __call__(self, x: Value, senders: Value, receivers: Value) -> Tensor:
        x, senders, receivers = self.checked_graph(x, self.weight.shape[1], senders, receivers)
        nodes = x.shape[0]
        senders, receivers = concat([senders, arange(nodes)]), concat([receivers, arange(nodes)])
        senders, receivers = self.define("s", senders), self.define("r", receivers)
        h = self.define("h", linear(self.weight, x).reshape(nodes, *self.sending.shape))
        sent, received = (einsum("nhd,hd->nh", h, vector) for vector in (self.sending, self.receiving))
        scores = self.define("e", leaky_relu(sent[senders] + received[receivers], 0.2))
        weights = self.define("alpha", segment_softmax(scores, receivers, nodes))
        messages = dropout(weights, self.rate)[:, :, None] * dropout(h, self.rate)[senders]
        z = segment_sum(messages, receivers, nodes).reshape(nodes, *self.bias.shape) + self.bias
        return self.activated(z, self.activation)


class MPNN(GraphLayer):
    """Message passing. One MLP makes a message of each edge and its ends; another updates a node from their sum."""

    def __init__(
        self, name: str | int, inputs: int, outputs: int, edge_features: int = 0, activation: Activation = relu
    ) -> None:
        super().__init__(name)
        self.message = MLP([2 * inputs + edge_features, outputs, outputs], activation, self.part("M"))
        self.update = MLP([inputs + outputs, outputs, outputs], activation, self.part("U"))
        self.inputs, self.edge_features = inputs, edge_features

    def __call__(self, x: Value, senders: Value, receivers: Value, edges: Value = None) -> Tensor:
        x, senders, receivers = self.checked_graph(x, self.inputs, senders, receivers)
        if edges is None and self.edge_features:
            raise ShapeError(f"{self.title} takes the edges' {self.edge_features} features as a fourth argument")
        features = [] if edges is None else [self.checked(edges, senders.shape[0], self.edge_features)]
        messages = self.message(concat([x[senders], x[receivers], *features], axis=1))
        received = self.define("m", segment_sum(messages, receivers, x.shape[0]))
        return self.update(concat([x, received], axis=1))
