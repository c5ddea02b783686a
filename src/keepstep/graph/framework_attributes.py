"""The attributes in which the frameworks' own classes keep their caches, hooks and flags.

`Attributes` omits these attributes unless the user names them. The list is explicit because it
decides what is saved. `tests/state/test_attributes.py` fails when a framework adds an attribute
that cannot be saved.
"""

import fnmatch
import functools
import re

from keepstep.graph.registry import mro_names

_KERAS_LAYER = """
    built _auto_config _call_context_args _called _compiled_trainable_state _dtype_policy
    _input_spec _losses _metrics _saved_model_* _supports_masking _trainable
"""
_KERAS_MODEL = """
    loss optimizer stop_training stop_evaluating stop_predicting _compile_config
    train_function test_function predict_function train_tf_function
    _distribution_strategy _jit_compile _nodes_by_depth _run_eagerly
"""
# An environment's description, the arguments that it was made with, and its clocks.
_ENVIRONMENT = """
    metadata render_mode spec _cached_spec _ezpickle_* _metadata _saved_kwargs
    episode_start_time episode_start_times t_start
"""

# For each qualified class name, patterns for the internal attributes of it and its subclasses.
_BY_CLASS = {
    "torch.nn.modules.module.Module": """
        training _parameters _buffers _modules _non_persistent_buffers_set _is_full_backward_hook
        _backward_*hooks _forward_*hooks* _state_dict_*hooks _load_state_dict_*hooks
        _compiled_call_impl
    """,
    "torch.nn.modules.rnn.RNNBase": "_flat_weight* _all_weights",
    "torch.nn.modules.lazy.LazyModuleMixin": "_load_hook _initialize_hook",
    "torch.nn.modules.container.ParameterList": "_size",
    "torch.nn.modules.container.ParameterDict": "_keys",
    "torch.optim.optimizer.Optimizer": """
        defaults param_groups state _optimizer_*_hooks _opt_called _warned_capturable_*
        _zero_grad_profile_name
    """,
    "torch.optim.lbfgs.LBFGS": "_params _numel_cache",
    "keepstep.optim.torch.base.Optimizer": "_iterations _keys _last",
    **dict.fromkeys(
        (
            "lightning.pytorch.core.module.LightningModule",
            "pytorch_lightning.core.module.LightningModule",
        ),
        """
        _automatic_optimization _compiler_ctx _current_fx_name _device _device_mesh _dtype
        _example_input_array _fabric _fabric_optimizers _hparams* _log_hyperparams
        _metric_attributes _param_requires_grad_state _strict_loading _trainer
        """,
    ),
    "gymnasium.core.Env": _ENVIRONMENT,
    "gymnasium.vector.vector_env.VectorEnv": f"{_ENVIRONMENT} closed env_fns",
    "gymnasium.vector.async_vector_env.AsyncVectorEnv": """
        context daemon error_queue max_concurrency parent_pipes processes shared_memory _state
    """,
    "gymnasium.spaces.box.Box": "bounded_* high* low*",
    "stable_baselines3.common.vec_env.base_vec_env.VecEnv": f"""
        {_ENVIRONMENT} class_attributes closed processes remotes waiting work_remotes
    """,
    "flax.nnx.pytreelib.Pytree": "_pytree__* _object__*",
    "flax.nnx.object.Object": "_object__*",
    "tensorflow.python.trackable.base.Trackable": "_self_*",
    "tensorflow.python.module.module.Module": "_name _name_scope _auto_repr",
    "keras.src.layers.layer.Layer": f"""
        {_KERAS_LAYER} quantization_config _allow_non_tensor_positional_args _build_shapes_dict
        _call_has_* _call_signature _convert_input_args _dtype _inbound_nodes _outbound_nodes
        _is_quantized _layers _lock _loss_ids _losses_override _non_trainable_variables
        _parent_path _path _remat_mode _seed_generators _torch_params _tracked _tracker
        _trainable_variables
    """,
    "keras.src.models.model.Model": f"""
        {_KERAS_MODEL} compiled steps_per_execution _compile_loss _compile_metrics
        _compute_loss_has_training_arg _distribute_strategy _eval_epoch_iterator _functional
        _initial_epoch _inputs _inputs_struct _jax_state* _loss_tracker _nodes _operations*
        _outputs _outputs_struct
    """,
    "keras.src.metrics.metric.Metric": "_dtype _dtype_policy _metrics _tracked _tracker _variables",
    "keras.src.optimizers.base_optimizer.BaseOptimizer": """
        built _distribution_strategy _iterations _learning_rate _lock _tracked _tracker
        _trainable_variables* _variables _weight_decay_by_var_key
    """,
    "tf_keras.src.engine.base_layer.Layer": f"""
        {_KERAS_LAYER} _activity_regularizer _auto_get_config _auto_track_sub_layers _autocast
        _build_input_shape _call_spec _callable_losses _captured_weight_regularizer
        _compute_dtype_object _dynamic _inbound_nodes_value _outbound_nodes_value _initial_weights
        _instrumented_keras_* _is_model_for_instrumentation _metrics_lock
        _name_scope_on_declaration _non_trainable_weights _obj_reference_counts_dict
        _preserve_input_structure_in_config _random_generator _stateful _thread_local
        _trainable_weights _updates
    """,
    "tf_keras.src.engine.training.Model": f"""
        {_KERAS_MODEL} compiled_loss compiled_metrics inputs outputs input_names output_names
        _autotune_steps_per_execution _base_model_initialized _checkpoint _cluster_coordinator
        _compute_output_and_mask_jointly _distribute_reduction_method _is_compiled
        _is_graph_network _layout_map _predict_counter _pss_evaluation_shards
        _steps_per_execution* _test_counter _train_counter _training_state
    """,
    "tf_keras.src.engine.functional.Functional": """
        _created_nodes _enable_dict_to_input_mapping _feed_input* _graph_initialized
        _has_explicit_input_shape _inferred_input_shape _input_coordinates _input_dtype
        _input_layers _layer_call_argspecs _nested_inputs _nested_outputs _network_nodes
        _output_*_cache _output_coordinates _output_layers _tensor_usage_count
        _use_legacy_deferred_behavior
    """,
    "tf_keras.src.optimizers.optimizer._BaseOptimizer": """
        _built _distribution_strategy _index_dict _iterations _learning_rate _mesh
        _run_with_dtensor _sharded_variable_builders _variables _coalesced_children
    """,
    "tf_keras.src.optimizers.legacy.optimizer_v2.OptimizerV2": """
        _deferred_slot_restorations _distribution_strategy _hyper _hypers_created _iterations
        _name _slot_names _slots _use_locking _weights
    """,
}


@functools.lru_cache(maxsize=4096)
def internal_names(cls: type) -> re.Pattern[str] | None:
    """A regex for a class's internal attributes, or `None` if no base is a framework's class."""
    patterns = [text for base in mro_names(cls) for text in _BY_CLASS.get(base, "").split()]
    return re.compile("|".join(map(fnmatch.translate, patterns))) if patterns else None
