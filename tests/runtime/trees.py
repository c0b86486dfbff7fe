import numpy as np
import onnx


def stumps(**changes):
    """One tree for each mode, of one test and two leaves, each way round for missing values."""
    modes = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")] * 2
    count = len(modes)
    attributes = {
        "n_targets": count,
        "nodes_treeids": np.arange(count).repeat(3).tolist(),
        "nodes_nodeids": [0, 1, 2] * count,
        "nodes_modes": [each for mode in modes for each in (mode, "LEAF", "LEAF")],
        "nodes_featureids": [1, 0, 0] * count,
        "nodes_values": [0.5, 0, 0] * count,
        "nodes_truenodeids": [1, 0, 0] * count,
        "nodes_falsenodeids": [2, 0, 0] * count,
        "nodes_missing_value_tracks_true": [0] * 18 + [1] * 18,
        "target_treeids": np.arange(count).repeat(2).tolist(),
        "target_nodeids": [1, 2] * count,
        "target_ids": np.arange(count).repeat(2).tolist(),
        "target_weights": np.linspace(0.1, 0.9, 2 * count).tolist(),
    }
    node = onnx.helper.make_node("TreeEnsembleRegressor", ["x"], ["y"], domain="ai.onnx.ml", **attributes | changes)
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [None, None]) for name in "xy")
    imports = [onnx.helper.make_opsetid("ai.onnx.ml", 3), onnx.helper.make_opsetid("", 17)]
    return onnx.helper.make_model(onnx.helper.make_graph([node], "g", [x], [y]), opset_imports=imports, ir_version=8)
