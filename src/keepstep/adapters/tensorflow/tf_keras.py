"""Adapters for the layers and optimizers of Keras 2, which is the package `tf_keras`."""

from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf
import tf_keras

from keepstep import pending
from keepstep.adapters.keras_common import keras_files, layer_pairing, models
from keepstep.adapters.keras_common.slot_variables import (
    Slots,
    SlotVariablesAdapter,
    parallel_lists,
)
from keepstep.adapters.keras_common.tracked_items import InPlaceAdapter
from keepstep.adapters.python.objects import builtin_optimizer_name
from keepstep.adapters.tensorflow import hooks, optimizers, private, sharded, traced_constants
from keepstep.adapters.tensorflow.trackables import TRACKED_ITEMS, TrackableAdapter
from keepstep.adapters.tensorflow.vocabularies import Vocabulary
from keepstep.graph import registry
from keepstep.graph.adapter import Adapter, Children, Info, ModelFile, ReadsModelFiles, Refresh
from keepstep.manifest.saved import Edge, SavedGraph
from keepstep.manifest.schema import Entry
from keepstep.runtime import patching
from keepstep.runtime.patching import Patch

_Legacy: TypeAlias = tf_keras.optimizers.legacy.Optimizer
_Current: TypeAlias = tf_keras.optimizers.Optimizer
_GENERATOR, _VOCABULARY = "_random_generator", "vocabulary"
_LOOKUPS = tf_keras.layers.StringLookup, tf_keras.layers.IntegerLookup
# The `build` methods that create no weights.
_WEIGHTLESS_BUILDS = tf_keras.layers.Layer.build, tf_keras.layers.Dropout.build


class LayerAdapter(TrackableAdapter, layer_pairing.KerasLayerAdapter):
    """Handles layers and metrics. It is also the base of the adapter for models."""

    def children(self, obj: tf_keras.layers.Layer) -> dict[str, object]:
        # A weight may have no name. The number of layers with weights changes while a model is
        # built, so its layers are saved only under their other name, `layer-N`.
        children = {
            name: child
            for name, child in super().children(obj).items()
            if name is not None and not name.startswith("layer_with_weights-")
        }
        if weights := private.own_weights(obj):
            held = [child for name, child in private.children(obj).items() if name is not None]
            named = {id(part) for part in tf.nest.flatten(held)}
            wholes = {id(whole): whole for whole in map(sharded.whole_of, weights)}
            nameless = [whole for key, whole in wholes.items() if key not in named]
            children |= {f"weight-{index}": weight for index, weight in enumerate(nameless)}
        if (generator := private.layer_generator(obj)) is not None:
            children[_GENERATOR] = generator
        return children | {key: Vocabulary(obj) for key in _vocabularies(obj)}

    def optional_children(self, obj: tf_keras.layers.Layer) -> dict[str, bool]:
        return super().optional_children(obj) | dict.fromkeys(_vocabularies(obj), False)

    def may_add_weights(self, obj: tf_keras.layers.Layer) -> bool:
        is_stock = type(obj).__module__.startswith("tf_keras.")
        return not (obj.built or (is_stock and type(obj).build in _WEIGHTLESS_BUILDS))

    def refresher(self, obj: tf_keras.layers.Layer) -> Refresh | None:
        def finalize() -> None:
            with tf.init_scope():
                # In graph mode, the derived values follow their variables.
                if tf.executing_eagerly():
                    obj.finalize_state()

        # `Normalization` and `Discretization` compute with values derived from their weights.
        has_copies = type(obj).finalize_state is not tf_keras.layers.Layer.finalize_state
        is_due = has_copies and obj.built and private.own_weights(obj)
        return traced_constants.refresher(obj, finalize if is_due else None)

    def non_weights(self, obj: tf_keras.layers.Layer) -> list[str]:
        return [_GENERATOR, *_vocabularies(obj)]

    def info(self, obj: tf_keras.layers.Layer) -> Info | None:
        names = _vocabularies(obj) if private.layer_generator(obj) is None else [_GENERATOR]
        return {"unseen": " ".join(names)} if names else None


def _vocabularies(layer: tf_keras.layers.Layer) -> list[str]:
    """Return the key of a lookup layer's vocabulary, or no key for any other layer."""
    # In graph mode, a table has contents only in a session.
    is_lookup = isinstance(layer, _LOOKUPS) and tf.compat.v1.executing_eagerly_outside_functions()
    return [_VOCABULARY] if is_lookup else []


class ModelAdapter(LayerAdapter, ReadsModelFiles):
    """Handles models. The layers of sequential and functional models are named `layer-N`."""

    def pair_children(
        self, obj: tf_keras.Model, children: Children, graph: SavedGraph, node: int
    ) -> dict[str, Edge | None]:
        return layer_pairing.pair(graph, node, children, "layer-", lambda: self._flow(obj))

    def translate(self, obj: tf_keras.Model, saved: ModelFile) -> Entry:
        attributes, snake_case = private.keras_saving(tf_keras)
        conventions = keras_files.FileConventions(attributes, _stored_variables, snake_case)
        return keras_files.translate(conventions, obj, saved)

    def refresher(self, obj: tf_keras.Model) -> Refresh | None:
        return models.step_retracer(obj, private.all_layers(obj))

    def _flow(self, obj: tf_keras.Model) -> Info:
        """Return the order in which data flows through a functional model's layers, or `{}`."""
        has_graph = getattr(obj, "outputs", None) and not isinstance(obj, tf_keras.Sequential)
        return layer_pairing.flow_info(obj.outputs, obj.layers) if has_graph else {}

    def info(self, obj: tf_keras.Model) -> Info | None:
        return models.config_info("tf_keras", obj, _serialize) | self._flow(obj)


def _stored_variables(layer: tf_keras.layers.Layer) -> dict[str, tf.Variable]:
    """Return the variables that Keras would save for a layer, by their names in its file."""
    if not isinstance(layer, tf_keras.layers.Layer):
        return {}
    if type(layer).save_own_variables is tf_keras.layers.Layer.save_own_variables:
        return {str(at): weight for at, weight in enumerate(private.own_weights(layer))}
    store: dict[str, tf.Variable] = {}
    layer.save_own_variables(store)
    return store


def _serialize(model: tf_keras.Model) -> object:
    # A slicing layer may hold an `Ellipsis`, which Keras 2 cannot serialize.
    def with_ellipsis(original: Callable[..., object], obj: object) -> object:
        return {"class_name": "__ellipsis__"} if obj is Ellipsis else original(obj)

    module, name = private.serializer(tf_keras)
    with patching.patched(Patch(module, name, with_ellipsis)):
        return getattr(module, name)(model)


class _LossScaleAdapter(InPlaceAdapter):
    def children(self, obj: tf_keras.mixed_precision.LossScaleOptimizer) -> dict[str, object]:
        return private.loss_scaling(obj)


class _OptimizerAdapter(SlotVariablesAdapter):
    finds_viewed_weights = True

    def resolve(self, obj: _Legacy | _Current) -> tuple[Adapter, object]:
        scales = isinstance(obj, tf_keras.mixed_precision.LossScaleOptimizer)
        return (_LOSS_SCALE if scales else self), obj

    def variables(self, obj: _Legacy | _Current) -> list[tf.Variable]:
        return list(obj.variables())


class LegacyAdapter(_OptimizerAdapter):
    """Handles `tf_keras.optimizers.legacy`, whose hyperparameters are variables too."""

    def signature(self, obj: _Legacy) -> str:
        return builtin_optimizer_name(obj, tf_keras.optimizers.legacy)

    def all_slots(self, obj: _Legacy) -> Slots:
        return optimizers.with_weights(private.legacy_slots(obj))

    def children(self, obj: _Legacy) -> dict[str, object]:
        return TRACKED_ITEMS.pick(private.children(obj).items())

    def fresh_clone(self, obj: _Legacy, weights: list[tf.Variable]) -> _Legacy:
        clone = type(obj).from_config(obj.get_config())
        private.make_legacy_slots(clone, sharded.split(weights))
        return clone


class CurrentAdapter(_OptimizerAdapter):
    """Handles the non-legacy `tf_keras.optimizers`, which keep a list for each kind of slot."""

    def signature(self, obj: _Current) -> str:
        return builtin_optimizer_name(obj, tf_keras.optimizers, tf_keras.optimizers.experimental)

    def all_slots(self, obj: _Current) -> Slots:
        return optimizers.with_weights(dict(self._lists(obj)[0]))

    def children(self, obj: _Current) -> dict[str, object]:
        skipped = {*self._lists(obj)[1], *private.NOT_SLOTS}
        named = (item for item in private.children(obj).items() if item[0] not in skipped)
        # An empty list is skipped too, since slots may be added to it later.
        return TRACKED_ITEMS.pick(item for item in named if _filled(item[1]))

    def fresh_clone(self, obj: _Current, weights: list[tf.Variable]) -> _Current:
        clone = type(obj).from_config(obj.get_config())
        clone.build(sharded.split(weights))
        return clone

    def _lists(self, obj: _Current) -> tuple[Slots, set[str]]:
        """Return each weight's key with its slots, and the names of the lists that hold slots."""
        attributes = (item for item in vars(obj).items() if item[0] not in private.NOT_SLOTS)
        return parallel_lists(attributes, private.weight_keys(obj), tf.Variable)


def _filled(child: private.Trackable) -> bool:
    """Whether a child is anything other than an empty list, dict or tuple."""
    return not isinstance(child, private.WRAPPERS) or bool(len(child))


def _build(
    original: Callable[..., object],
    layer: tf_keras.layers.Layer,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    """Wrap the building of a layer, to deliver pending values to what it creates."""
    # Unnamed weights and RNGs are created here, and no other hook sees them being attached.
    unbuilt = not layer.built
    result = original(layer, *args, **kwargs)
    if unbuilt:  # The layer's saved counterpart may be known only now.
        pending.deliver_to_new_objects()
    return result


_LOSS_SCALE = _LossScaleAdapter()
registry.add(LayerAdapter(), tf_keras.layers.Layer)
registry.add(ModelAdapter(), tf_keras.Model)
registry.add(LegacyAdapter(), _Legacy)
registry.add(CurrentAdapter(), _Current)
registry.capabilities["tf_keras"] = registry.Capabilities(
    watch=patching.Switch(
        Patch(_Legacy, private.LEGACY_MAKES_SLOTS, patching.after(hooks.deliver_below)),
        Patch(_Current, private.BEFORE_UPDATE, patching.before(hooks.deliver_below)),
        Patch(tf_keras.layers.Layer, private.LAYER_BUILDS, _build),
        Patch(tf_keras.Sequential, "add", patching.after(hooks.deliver_below)),
    )
)
