"""The vocabulary of a lookup layer, in either Keras. It lives in a table, and in no variable."""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from keepstep.adapters.tensorflow import private, resources
from keepstep.graph.adapter import ReadsUntyped
from keepstep.runtime.errors import MismatchError

NAME = "tensorflow.Vocabulary"
# A table is as good as constant, and reading a large one would add to every save.
_tokens: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Vocabulary:
    """Stands for the tokens of a `StringLookup` or an `IntegerLookup`, and their weights."""

    layer: Any


class VocabularyAdapter(ReadsUntyped):
    """The state has the tokens in the order of their indices, without the special ones."""

    name, holds_user_arrays = NAME, False

    def get_state(self, obj: Any) -> Any:
        layer = obj.layer
        with tf.init_scope():
            if layer.lookup_table not in _tokens:
                _tokens[layer.lookup_table] = resources.encode(_read_tokens(layer))
            weights = private.idf_weights(layer)
            tokens = _tokens[layer.lookup_table]  # Strings are a dict of arrays already.
            state = dict(tokens) if isinstance(tokens, dict) else {"tokens": tokens}
            return state if weights is None else state | {"idf_weights": weights.numpy()}

    def set_state(self, obj: Any, state: Any) -> None:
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

    def signature(self, obj: Any) -> str:
        layer = obj.layer
        dtype = tf.as_dtype(layer.vocabulary_dtype).name
        return f"vocabulary of {dtype} from index {private.first_token_index(layer)}"


def _read_tokens(layer: Any) -> Any:
    if not int(layer.lookup_table.size()):
        return tf.zeros((0,), layer.vocabulary_dtype)
    keys, values = layer.lookup_table.export()
    tokens, indices = (values, keys) if layer.invert else (keys, values)
    return tf.gather(tokens, tf.argsort(indices))


VOCABULARIES = VocabularyAdapter()
