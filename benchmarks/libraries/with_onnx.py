"""A ReLU network in ONNX Runtime, built directly and not by symnet's exporter."""

import os
from collections.abc import Sequence

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


def serialised(values: Sequence[np.ndarray]) -> bytes:
    nodes, h = [], "x"
    for k in range(0, len(values), 2):
        nodes.append(helper.make_node("Gemm", [h, f"p{k}", f"p{k + 1}"], [f"z{k}"], transB=1))
        nodes.append(helper.make_node("Relu", [f"z{k}"], [h := f"a{k}"]))
    nodes.pop()
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", values[0].shape[1]])
    y = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, ["rows", len(values[-1])])
    weights = [numpy_helper.from_array(value, f"p{k}") for k, value in enumerate(values)]
    graph = helper.make_graph(nodes, "network", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def session(model: bytes | str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.process_cpu_count()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
