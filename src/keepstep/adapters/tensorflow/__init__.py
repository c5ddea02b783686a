"""Adapters for TensorFlow's tensors, variables and trackable objects, and for its optimizers."""

import tensorflow as tf

from keepstep.adapters.tensorflow import (
    distributed,
    graph_mode,
    hooks,
    keepstep_optim,
    optimizers,
    private,
    random_ops,
    resources,
    sharded,
    tensors,
    tf_train,
    traced_saves,
    trackables,
    variables,
    vocabularies,
)
from keepstep.graph import registry
from keepstep.runtime.errors import KeepstepError

private.let_through(KeepstepError)
tf_train.install()
registry.add(tensors.TENSORS, tf.Tensor, names=("tensorflow",))
registry.add(variables.VARIABLES, tf.Variable)
registry.add(sharded.SHARDED_VARIABLES, private.ShardedVariable)
registry.add(resources.DYNAMIC_VARIABLES, names=(resources.DYNAMIC_VARIABLES.name,))
registry.add(resources.RESOURCES, names=(resources.RESOURCES.name,))
registry.add(vocabularies.VOCABULARIES, vocabularies.Vocabulary, names=(vocabularies.NAME,))
registry.add(trackables.TrackableAdapter(), private.Trackable)
registry.add(resources.PythonStateAdapter(), tf.train.experimental.PythonState)
registry.add(trackables.TRACKED_ITEMS, *private.WRAPPERS)
registry.add(optimizers.V1Adapter(), tf.compat.v1.train.Optimizer)
registry.add(keepstep_optim.KeepstepOptimizerAdapter(), keepstep_optim.Optimizer)
registry.capabilities["tensorflow"] = registry.Capabilities(
    generator=resources.GlobalRandom(),
    watch=hooks.watch,
    on_create=hooks.on_create,
    world=distributed.world,
    add_to_graph=traced_saves.add_to_graph,
    hidden_draws=random_ops.HIDDEN_DRAWS,
    run_ops=graph_mode.run_ops,
    out_of_memory=lambda error: isinstance(error, tf.errors.ResourceExhaustedError),
)
