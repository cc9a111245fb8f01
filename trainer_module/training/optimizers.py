"""The optimizers, and the loss that they minimize."""

import math
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from trainer_module.config import TrainConfig

LearningRate: TypeAlias = float | keras.optimizers.schedules.LearningRateSchedule
_NEWTON_SCHULZ_STEPS = 3


class HalfL2(keras.regularizers.L2):
    """`l2` / 2 times the sum of squares. Keras's L2 makes several copies of each kernel, and VGG has one of 400 MB."""

    def __call__(self, kernel: Any) -> tf.Tensor:
        return self.l2 * tf.nn.l2_loss(kernel)


class SGD(keras.optimizers.SGD):
    """Keras's SGD with an in-place momentum update. The base class makes three more copies of each kernel."""

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        if not self.momentum or isinstance(gradient, tf.IndexedSlices):
            super().update_step(gradient, variable, learning_rate)
            return
        tf.raw_ops.ResourceApplyKerasMomentum(
            var=variable.handle,
            accum=self.momentums[self._get_variable_index(variable)].value.handle,
            lr=tf.cast(learning_rate, variable.dtype),
            grad=tf.cast(gradient, variable.dtype),
            momentum=self.momentum,
            use_nesterov=self.nesterov,
        )


class AdamW(keras.optimizers.AdamW):
    """AdamW that decays only kernels. The base class also decays biases and the scales of batch normalization."""

    def build(self, variables: list[Any]) -> None:
        if not self.built:
            self.exclude_from_weight_decay([variable for variable in variables if not _is_kernel(variable)])
        super().build(variables)

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        """One fused op replaces about twenty, which shortens both the step and its tracing."""
        if isinstance(gradient, tf.IndexedSlices):
            super().update_step(gradient, variable, learning_rate)
            return
        index = self._get_variable_index(variable)
        step = tf.cast(self.iterations + 1, variable.dtype)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self._momentums[index].value.handle,
            v=self._velocities[index].value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=tf.cast(learning_rate, variable.dtype),
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=tf.cast(gradient, variable.dtype),
        )


class Muon(keras.optimizers.SGD):
    """Nesterov SGD that orthogonalizes its updates to convolution kernels (Jordan et al., 2024).

    Keras's Muon leaves convolutions to AdamW. Here their kernels are rescaled to a fixed norm, which replaces weight
    decay and suits kernels that are followed by batch normalization.
    """

    BIAS_RATE_MULTIPLIER = 8.0  # Biases have small gradients, so they take larger SGD steps.

    def update_step(self, gradient: tf.Tensor, variable: Any, learning_rate: tf.Tensor) -> None:
        rank = len(variable.shape)
        if rank != 4:
            rate_multiplier = self.BIAS_RATE_MULTIPLIER if rank == 1 else 1
            super().update_step(gradient, variable, learning_rate * rate_multiplier)
            return
        if self.momentum:
            velocity = self.momentums[self._get_variable_index(variable)]
            new_velocity = velocity * self.momentum + gradient
            self.assign(velocity, new_velocity)
            gradient += self.momentum * new_velocity
        filter_count = variable.shape[-1]
        direction = tf.reshape(_orthogonalize_matrix(tf.reshape(gradient, [-1, filter_count])), variable.shape)
        rescaled_kernel = variable * (math.sqrt(filter_count) / tf.norm(variable))
        self.assign(variable, rescaled_kernel - learning_rate * direction)


def _is_kernel(variable: Any) -> bool:
    return len(variable.shape) > 1


def _orthogonalize_matrix(matrix: tf.Tensor) -> tf.Tensor:
    """Runs Newton-Schulz iterations, which move every singular value toward 1."""
    x = matrix / (tf.norm(matrix) + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram_matrix = tf.matmul(x, x, transpose_a=True)
        x = 3.4445 * x + x @ (-4.775 * gram_matrix + 2.0315 * gram_matrix @ gram_matrix)
    return x


def build_optimizer(config: TrainConfig, learning_rate: LearningRate) -> keras.Optimizer:
    """Returns the optimizer of `train.optimizer`. Only AdamW applies `train.weight_decay` itself."""
    options = config.optimizer
    match options.kind:
        case "sgd":
            return SGD(learning_rate, float(options.momentum), options.nesterov)
        case "muon":
            return Muon(learning_rate, float(options.momentum), nesterov=True)
        case "adamw":
            return AdamW(learning_rate, weight_decay=config.weight_decay)
        case kind:
            optimizer_class = type(keras.optimizers.get(kind))
            return optimizer_class(learning_rate)


def compile_model(model: keras.Model, config: TrainConfig, learning_rate: LearningRate) -> None:
    """Compiles `model` with a new optimizer, whose variables are built so that a checkpoint can restore them.

    The metric `cross_entropy` is the loss without label smoothing, class weights and regularization.
    """
    if config.weight_decay and config.optimizer.kind != "adamw":
        # An L2 term in the loss, as in the ResNet and VGG papers. Keras's `weight_decay` argument is decoupled.
        for variable in model.trainable_weights:
            if _is_kernel(variable) and variable.regularizer is None:
                variable.regularizer = HalfL2(config.weight_decay)
    model.compile(
        build_optimizer(config, learning_rate),
        keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=config.label_smoothing),
        metrics=["accuracy", keras.metrics.CategoricalCrossentropy("cross_entropy", from_logits=True)],
        jit_compile=False,  # XLA is slower on CPUs.
    )
    model.optimizer.build(model.trainable_weights)
