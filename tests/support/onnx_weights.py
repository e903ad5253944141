"""A minimal network."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def build_scaling_weights(factor, domain="", external=None):
    """ONNX weights that multiply by `factor`."""
    tensor = numpy_helper.from_array(np.array([factor], "float32"), "factor")
    if external:
        onnx.external_data_helper.set_external_data(tensor, external)
        tensor.ClearField("raw_data")
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Mul", ["x", "factor"], ["y"], domain=domain)], "g", [x], [y], [tensor])
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
