"""Trains a boosted model on FOLDER/table.npz and exports it as its makers advise: boosted.py KIND FOLDER."""

import sys
from pathlib import Path

import numpy as np

kind, folder = sys.argv[1], Path(sys.argv[2])
table, file = np.load(folder / "table.npz"), folder / "model.onnx"
x, y = table["x"], table["y"]

if kind == "catboost":
    import catboost

    model = catboost.CatBoostClassifier(iterations=200, verbose=False, allow_writing_files=False, thread_count=1)
    model.fit(x, y).save_model(str(file), format="onnx")
else:
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    if kind == "lightgbm":
        import lightgbm

        model = lightgbm.LGBMClassifier(n_estimators=200, verbose=-1, n_jobs=1, random_state=0)
        model.fit(x, y, categorical_feature=table["categorical"].tolist())
        convert = onnxmltools.convert_lightgbm
    else:
        import xgboost

        model = xgboost.XGBClassifier(n_estimators=200, n_jobs=1, random_state=0).fit(x, y)
        convert = onnxmltools.convert_xgboost
    file.write_bytes(convert(model, initial_types=[("X", FloatTensorType([None, x.shape[1]]))]).SerializeToString())
