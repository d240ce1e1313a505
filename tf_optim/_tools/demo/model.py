"""A small byte-level transformer.

Configs and examples match on its variables' paths, which are the same under every front end:

    embeddings/{byte,position}/embeddings
    block_{0,1}/attention_norm/{gamma,beta}
    block_{0,1}/attention/{query,key,value,output}/{kernel,bias}
    block_{0,1}/mlp_norm/{gamma,beta}
    block_{0,1}/mlp/{expand,project}/{kernel,bias}
    final_norm/{gamma,beta}
    head/{kernel,bias}
"""

from typing import Any

import tensorflow as tf

VOCABULARY = 256
CONTEXT = 64
WIDTH = 128
HEADS = 4
BLOCKS = 2


def attend(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """Causal multi-head attention over [batch, CONTEXT, WIDTH] tensors."""
    depth = WIDTH // HEADS

    def by_head(x: tf.Tensor) -> tf.Tensor:
        return tf.transpose(tf.reshape(x, [-1, CONTEXT, HEADS, depth]), [0, 2, 1, 3])

    future = 1 - tf.linalg.band_part(tf.ones([CONTEXT, CONTEXT], query.dtype), -1, 0)
    scores = tf.matmul(by_head(query * depth**-0.5), by_head(key), transpose_b=True)
    mixed = tf.matmul(tf.nn.softmax(scores - 1e9 * future), by_head(value))
    return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, CONTEXT, WIDTH])


def build_model(seed: int = 0, keras: Any = None) -> Any:
    """Maps [batch, CONTEXT] bytes to the logits of each next byte.

    Args:
        seed: Of the initial weights.
        keras: The Keras package to build with. The default is `tf.keras`.
    """
    keras = keras or tf.keras
    layers = keras.layers
    layer: Any = layers.Layer

    def norm(name: str) -> Any:
        return layers.LayerNormalization(epsilon=1e-4, name=name)

    class Embeddings(layer):
        def build(self, input_shape: Any) -> None:
            self.byte = layers.Embedding(VOCABULARY, WIDTH, name="byte")
            self.position = layers.Embedding(CONTEXT, WIDTH, name="position")

        def call(self, tokens: tf.Tensor) -> tf.Tensor:
            return self.byte(tokens) + self.position(tf.range(CONTEXT))

    class Attention(layer):
        def build(self, input_shape: Any) -> None:
            self.inputs = [layers.Dense(WIDTH, name=name) for name in ("query", "key", "value")]
            self.mix = layers.Dense(WIDTH, name="output")

        def call(self, x: tf.Tensor) -> tf.Tensor:
            return self.mix(attend(*(dense(x) for dense in self.inputs)))

    class Mlp(layer):
        def build(self, input_shape: Any) -> None:
            self.expand = layers.Dense(4 * WIDTH, activation="relu", name="expand")
            self.project = layers.Dense(WIDTH, name="project")

        def call(self, x: tf.Tensor) -> tf.Tensor:
            return self.project(self.expand(x))

    class Block(layer):
        def build(self, input_shape: Any) -> None:
            self.attention_norm = norm("attention_norm")
            self.attention = Attention(name="attention")
            self.mlp_norm = norm("mlp_norm")
            self.mlp = Mlp(name="mlp")

        def call(self, x: tf.Tensor) -> tf.Tensor:
            x += self.attention(self.attention_norm(x))
            return x + self.mlp(self.mlp_norm(x))

    keras.utils.set_random_seed(seed)
    tokens = keras.Input((CONTEXT,), dtype="int32", name="tokens")
    x = Embeddings(name="embeddings")(tokens)
    for index in range(BLOCKS):
        x = Block(name=f"block_{index}")(x)
    logits = layers.Dense(VOCABULARY, name="head")(norm("final_norm")(x))
    return keras.Model(tokens, logits, name="byte_transformer")
