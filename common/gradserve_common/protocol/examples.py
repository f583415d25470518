"""What the kinds' examples share: a model with six weights, and three samples."""

MODEL = {"format": "layers", "layers": [{"type": "Linear", "args": [2, 2]}, {"type": "Tanh"}]}
BATCH = {"inline": {"input": [[1.0, 2.0], [0.5, -1.0], [-1.5, 0.5]], "target": [[0.5, 0.0], [0.0, 0.5], [-0.5, 0.5]]}}
VECTOR = {"inline": {"0.weight": [[1.0, 0.0], [0.0, 1.0]], "0.bias": [0.5, -0.5]}}

WITHOUT_LOSS = {"model": MODEL, "data": [BATCH]}
WITH_LOSS = {**WITHOUT_LOSS, "loss": "mse"}
