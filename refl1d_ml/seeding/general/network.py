"""The general network in Keras."""

from typing import Any

from refl1d_ml.learning.backend import keras, tf
from refl1d_ml.seeding.general.context_features import CANDIDATE_FEATURE_COUNT, STACK_FEATURE_COUNT
from refl1d_ml.seeding.general.decoding import INNOVATION_GRID

ops = keras.ops

# Layers that run once for each step are wider than those that run for each candidate.
CONTEXT_WIDTH, CANDIDATE_WIDTH, CANDIDATE_LAYER_COUNT = 192, 48, 3

_CLASS_COUNT = len(INNOVATION_GRID)


class CandidateScorer(keras.Model):
    """The training model: from a step's features to a score for each candidate, and logits (2, class) for the first."""

    def __init__(self) -> None:
        super().__init__()
        dense = keras.layers.Dense
        self.context = [dense(CONTEXT_WIDTH, activation="silu", name=f"context_{index}") for index in range(2)]
        self.modulation = dense(
            2 * CANDIDATE_LAYER_COUNT * CANDIDATE_WIDTH, kernel_initializer="zeros", name="modulation"
        )
        self.candidate_layers = [
            dense(CANDIDATE_WIDTH, use_bias=False, name=f"candidate_{index}") for index in range(CANDIDATE_LAYER_COUNT)
        ]
        self.score = dense(1, use_bias=False, name="score")
        self.head = [dense(CONTEXT_WIDTH // (1 + index), activation="silu", name=f"head_{index}") for index in range(2)]
        self.logits = dense(2 * _CLASS_COUNT, name="logits")

    def call(self, inputs: tuple[Any, Any]) -> tuple[Any, Any]:
        context, hidden, candidates = self.encode_features(*inputs)
        return tf.transpose(self.compute_scores(hidden)), self.compute_logits(context, hidden[0], candidates[0])

    def encode_features(self, stack_features: Any, candidate_features: Any) -> tuple[Any, Any, Any]:
        """The context (stack, CONTEXT_WIDTH), and the candidates' states and features (candidate, stack, ...).

        In that layout the modulation broadcasts over the first axis, which is the fastest for onnxruntime.
        """
        context = self.context[0](stack_features)
        context = context + self.context[1](context)
        # Feature-wise linear modulation: the context gives a scale and a bias for each candidate layer.
        modulation = ops.split(self.modulation(context), 2 * CANDIDATE_LAYER_COUNT, axis=1)
        hidden = candidates = ops.transpose(candidate_features, (2, 0, 1))
        for index, layer in enumerate(self.candidate_layers):
            activation = ops.relu(_apply_dense(layer, hidden) * (1 + modulation[2 * index]) + modulation[2 * index + 1])
            hidden = hidden + activation if index else activation
        return context, hidden, candidates

    def compute_scores(self, hidden: Any) -> Any:
        """(candidate, stack)"""
        return tf.squeeze(_apply_dense(self.score, hidden), 2)

    def compute_logits(self, *inputs: Any) -> Any:
        hidden = self.head[1](self.head[0](ops.concatenate(inputs, axis=1)))
        return ops.reshape(self.logits(hidden), (-1, 2, _CLASS_COUNT))


def _apply_dense(layer: Any, inputs: Any) -> Any:
    """For a layer without a bias. On three axes, `layer(inputs)` would export as eight ONNX nodes instead of one."""
    if not layer.built:
        layer.build(inputs.shape)
    return tf.matmul(inputs, layer.kernel)


def compute_loss(targets: Any, outputs: Any) -> Any:
    """The cross-entropies of the true candidate, which is the first, and of the true contrast and roughness classes."""
    scores, logits = outputs
    one_hot = ops.one_hot(ops.cast(targets, "int32"), _CLASS_COUNT)
    return -ops.log_softmax(scores)[:, 0] - ops.sum(one_hot * ops.log_softmax(logits), axis=(1, 2))


def build_inference_model(scorer: CandidateScorer) -> Any:
    """The exported model, which runs one decoding step for all channels in one call.

    Its inputs are both feature arrays (channel × sample, ...), and Gumbel noise (channel, sample, candidate). Its
    outputs are the index (sample,) of the candidate with the highest sum of scores and noise over the channels, and
    that candidate's logits (channel × sample, 2, class) for the contrast and the roughness.
    """

    def select_candidates(inputs: list[Any]) -> tuple[Any, Any]:
        stack_features, candidate_features, noise = inputs
        context, hidden, candidates = scorer.encode_features(stack_features, candidate_features)
        # TensorFlow's operations export as fewer ONNX nodes than those of Keras, whose argmax does not convert.
        scores = tf.reshape(tf.transpose(scorer.compute_scores(hidden)), tf.shape(noise))
        indices = tf.argmax(tf.reduce_sum(scores + noise, axis=0), axis=1, output_type="int32")
        stack_count = tf.shape(stack_features)[0]
        rows = tf.tile(indices, tf.shape(noise)[:1]) * stack_count + tf.range(stack_count)
        selected = (tf.gather(tf.reshape(array, (-1, array.shape[2])), rows) for array in (hidden, candidates))
        return indices, scorer.compute_logits(context, *selected)

    inputs = [keras.Input(shape) for shape in ((STACK_FEATURE_COUNT,), (CANDIDATE_FEATURE_COUNT, None), (None, None))]
    return keras.Model(inputs, keras.layers.Lambda(select_candidates, output_shape=[(), (2, _CLASS_COUNT)])(inputs))
