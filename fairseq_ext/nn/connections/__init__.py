"""The connections by name, for `--encoder-connection` and `--decoder-connection`."""

from fairseq_ext.nn.connections.admin import Admin
from fairseq_ext.nn.connections.aggregation import DenseResidual, LayerFusion, TransparentAttention
from fairseq_ext.nn.connections.attention_residual import AttentionResidual
from fairseq_ext.nn.connections.base import Connection
from fairseq_ext.nn.connections.dlcl import Dlcl
from fairseq_ext.nn.connections.residual import DeepNorm, Residual
from fairseq_ext.utils.registry import Registry

CONNECTIONS: Registry[type[Connection]] = Registry(
    "connection",
    {
        "residual": Residual,
        "dlcl": Dlcl,
        "deepnorm": DeepNorm,
        "dense": DenseResidual,
        "fusion": LayerFusion,
        "transparent": TransparentAttention,
        "admin": Admin,
        "attention_residual": AttentionResidual,
    },
)


def register_connection(name: str, kind: type[Connection]) -> None:
    """Add a value of `--encoder-connection` and `--decoder-connection`."""
    CONNECTIONS.register(name, kind)
