import numpy as np
import onnx

VALUES = [-2, 0, 1, 2, 2.5, 3, 4, 5, 7, 40, 100, 100_000]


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
    return _regressor(attributes | changes)


def grown(seed, trees=11, targets=3):
    """Trees of uneven depth, in every mode, with chains of tests for categories as LightGBM's are exported."""
    random, nodes, votes = np.random.default_rng(seed), [], []

    def draw(depth):
        if depth and random.random() < 0.15 * depth:
            return float(random.integers(-8, 9)) / 4
        feature, missing, yes, no = (
            int(random.integers(4)),
            int(random.random() < 0.3),
            draw(depth + 1),
            draw(depth + 1),
        )
        if random.random() < 0.5:
            return random.choice(["LEQ", "LT", "GTE", "GT", "NEQ"]), feature, random.choice(VALUES), missing, yes, no
        for member in random.choice(VALUES, 3) if depth < 3 else ():
            no = "EQ", feature, member, missing, yes, no
        return no

    def write(tree, first, node):
        number = len(nodes) - first
        nodes.append([tree, number, "LEAF", 0, 0.0, 0, 0, 0])
        if isinstance(node, float):
            # Trees vote for every target with an even seed, and for one each with an odd one.
            votes.extend(
                (tree, number, each, node + each) for each in ([tree % targets] if seed % 2 else range(targets))
            )
        else:
            mode, feature, value, missing, *sides = node
            children = [write(tree, first, side) for side in sides]
            nodes[first + number][2:] = f"BRANCH_{mode}", feature, float(value), missing, *children
        return number

    for tree in range(trees):
        write(tree, len(nodes), draw(0))
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    attributes = dict(zip((f"nodes_{name}" for name in names.split()), zip(*nodes, strict=True), strict=True))
    names = "treeids nodeids ids weights"
    attributes |= zip((f"target_{name}" for name in names.split()), zip(*votes, strict=True), strict=True)
    return _regressor(attributes | {"n_targets": targets})


def rows_for_trees(count):
    return np.random.default_rng(count).choice(np.float32([*VALUES, 4.5, np.nan, np.inf, -np.inf, 3e9]), (count, 4))


def _regressor(attributes):
    node = onnx.helper.make_node("TreeEnsembleRegressor", ["x"], ["y"], domain="ai.onnx.ml", **attributes)
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [None, None]) for name in "xy")
    imports = [onnx.helper.make_opsetid("ai.onnx.ml", 3), onnx.helper.make_opsetid("", 17)]
    return onnx.helper.make_model(onnx.helper.make_graph([node], "g", [x], [y]), opset_imports=imports, ir_version=8)
