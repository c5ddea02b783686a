"""Each private part of a framework that snapshots lean on, so that a change fails loudly."""

import pytest
import torch
from torch import distributions as d
from torch import nn

from keepstep.snapshots.torch import private

pytestmark = pytest.mark.slow


class Blocks(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            x = x.sin()
        with torch.autocast("cpu"):
            x = x.cos()
        x = torch.cond(x.sum() > 0, torch.exp, torch.tanh, (x,))
        return x.to(torch.float64) if x.shape[0] < 9 else x


def test_export_names_its_blocks_and_keeps_what_it_assumed_of_sizes():
    exported = torch.export.export(
        Blocks(), (torch.ones(3),), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
    )
    first, *nodes = exported.graph.nodes
    blocks = [private.higher_order_name(node.target) for node in nodes]
    assert list(filter(None, blocks)) == [private.GRAD_MODE, private.AUTOCAST, private.COND]
    assert private.ASSERT_METADATA in [
        str(n.target) for n in nodes if private.is_operator(n.target)
    ]
    size = first.meta["val"].shape[0]
    conditions = [private.settled(size, found) for found in private.size_conditions(size)]
    assert (private.size_expression(size) < 9) in conditions


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layers_length_is_free_inside_the_block_and_only_there(cls):
    def length():
        free = [{0: torch.export.Dim.AUTO}]
        exported = torch.export.export(cls(2, 2), (torch.ones(3, 2, 2),), dynamic_shapes=free)
        *_, x = exported.graph.find_nodes(op="placeholder")
        return str(private.size_expression(x.meta["val"].shape[0]))

    assert length() == "3"
    with private.any_sequence_length():
        assert length() != "3"
    assert length() == "3"


def test_distributions_keep_their_settings_where_they_did():
    with private.no_validation():
        assert d.Normal(0.0, -1.0, validate_args=True).scale == -1
    with pytest.raises(ValueError, match="scale"):
        d.Normal(0.0, -1.0, validate_args=True)
    for cls in (d.OneHotCategorical, d.Multinomial):
        assert "logits" in vars(private.categorical_of(cls(logits=torch.ones(2))))
    assert [private.caches(d.TanhTransform(size)) for size in (0, 1)] == [False, True]


def test_tensorflow_has_its_composite_base_and_a_plain_holder():
    import tensorflow as tf

    from keepstep.snapshots.tensorflow.private import CompositeTensor, StatefulObject

    assert isinstance(tf.ragged.constant([[1], []]), CompositeTensor)
    holder = StatefulObject()
    holder.variables = [tf.Variable(1.0)]
    assert list(tf.train.TrackableView.children(holder)) == ["variables"]
