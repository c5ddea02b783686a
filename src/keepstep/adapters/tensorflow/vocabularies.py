"""The adapter for a lookup layer's vocabulary, which is in a table rather than in a variable.

It serves both Keras 3 and Keras 2.
"""

import weakref
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from keepstep.adapters.keras_common import Layer
from keepstep.adapters.tensorflow import private, resources
from keepstep.graph.adapter import ReadsUntyped
from keepstep.manifest import dtypes
from keepstep.runtime.errors import MismatchError

NAME = "tensorflow.Vocabulary"
# Caches each table's tokens. A table hardly ever changes, and reading a large one is slow.
_tokens: "weakref.WeakKeyDictionary[object, resources.Encoded]" = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Vocabulary:
    """A proxy for the tokens of a `StringLookup` or an `IntegerLookup`, and their IDF weights."""

    layer: Layer


class VocabularyAdapter(ReadsUntyped):
    """Saves the tokens in the order of their indices, without the special tokens."""

    name, holds_user_arrays = NAME, False

    def get_state(self, obj: Vocabulary) -> dict[str, dtypes.Array]:
        layer = obj.layer
        with tf.init_scope():
            if layer.lookup_table not in _tokens:
                _tokens[layer.lookup_table] = resources.encode(_read_tokens(layer))
            weights = private.idf_weights(layer)
            tokens = _tokens[layer.lookup_table]  # Strings are already encoded as a dict of arrays.
            state = dict(tokens) if isinstance(tokens, dict) else {"tokens": tokens}
            return state if weights is None else state | {"idf_weights": weights.numpy()}

    def set_state(self, obj: Vocabulary, state: dict[str, dtypes.Array]) -> None:
        layer = obj.layer
        with tf.init_scope():
            tokens, live = resources.decode(state.get("tokens", state)), _read_tokens(layer)
            if not np.array_equal(tokens.numpy(), live.numpy()):
                if private.is_from_file(layer.lookup_table):
                    raise MismatchError(
                        f"The vocabulary file of {layer.name} has other tokens than were saved. "
                        "Give the layer the file that it had, or none to take the saved tokens."
                    )
                _tokens.pop(layer.lookup_table, None)
                private.replace_tokens(layer, tokens)
            if "idf_weights" in state:
                private.set_idf_weights(layer, np.asarray(state["idf_weights"]))

    def signature(self, obj: Vocabulary) -> str:
        layer = obj.layer
        dtype = tf.as_dtype(layer.vocabulary_dtype).name
        return f"vocabulary of {dtype} from index {private.first_token_index(layer)}"


def _read_tokens(layer: Layer) -> tf.Tensor:
    if not int(layer.lookup_table.size()):
        return tf.zeros((0,), layer.vocabulary_dtype)
    keys, values = layer.lookup_table.export()
    tokens, indices = (values, keys) if layer.invert else (keys, values)
    return tf.gather(tokens, tf.argsort(indices))


VOCABULARIES = VocabularyAdapter()
