"""Reading the linear layers of a user's Flax model, for the non-negative transform."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from itertools import takewhile
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from flax.linen.dtypes import promote_dtype
from flax.traverse_util import flatten_dict
from jaxtyping import Array, PyTree

from optisim.errors import OptisimError
from optisim.layers.convolution import convolve
from optisim.layers.nonnegative import LINEAR_LAYERS, layer_name

# Flax's own modules that only arrange other layers, or do nothing at inference.
TRANSPARENT = (nn.Sequential, nn.RNN, nn.Bidirectional, nn.Dropout)
HOW_TO_TIE = "To tie weights, call one layer twice"
# The fields by which a layer can be made to compute something else, and their values that do not.
PLAIN_HOOKS = {
    "dot_general": (None, jax.lax.dot_general),
    "dot_general_cls": (None,),
    "conv_general_dilated": (None, jax.lax.conv_general_dilated, convolve),
    "conv_general_dilated_cls": (None,),
    "promote_dtype": (None, promote_dtype),
}


class Signed(NamedTuple):
    """A linear layer's signed weights. In a recurrent cell, the kernel's last `state_size` rows act on the state."""

    kernel: np.ndarray
    bias: np.ndarray
    state_size: int = 0


@dataclass
class _Pending:
    name: str
    scale: np.ndarray
    offset: np.ndarray
    reaches: Any = None  # the array in which its output arrives at the layers that take it


@dataclass
class SignedLayers:
    """Reads the model's linear layers in one traced call, folding each batch normalisation into its neighbour."""

    variables: PyTree
    layers: dict[str, Signed] = field(default_factory=dict)
    used: set[tuple[str, ...]] = field(default_factory=set)
    produced: list[tuple[Any, str]] = field(default_factory=list)  # linear layers' outputs, and whose they are
    normalisations: list[str] = field(default_factory=list)
    pending: _Pending | None = None  # a batch normalisation that waits for the layer after it

    def read(self, model: nn.Module, inputs: Array, call_options: Mapping[str, Any]) -> dict[str, Signed]:
        with nn.intercept_methods(self._intercept):
            jax.eval_shape(lambda x: model.apply(self.variables, x, **call_options), inputs)
        self._refuse_unfolded()
        for path in flatten_dict(self.variables.get("params", {})):
            if not any(path[:depth] in self.used for depth in range(len(path))):
                raise OptisimError(
                    f"cannot convert {'.'.join(path)}: it is no parameter of a layer that the call uses and can convert"
                )
        return self.layers

    def _refuse_unfolded(self) -> None:
        if self.pending and self.pending.reaches is None:
            raise OptisimError(f"cannot convert {self.pending.name}: there is no layer to fold it into")

    def _own(self, layer: nn.Module, collection: str = "params") -> PyTree:
        own = reduce(lambda tree, key: tree.get(key, {}), layer.path, self.variables.get(collection, {}))
        return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), own)

    def _intercept(self, call: Callable, args: Any, kwargs: Any, context: Any) -> Any:
        layer, given = context.module, [*args, *kwargs.values()]
        name, kind = layer_name(layer), type(layer)
        if context.method_name != "__call__" or isinstance(layer.parent, nn.SimpleCell):
            return call(*args, **kwargs)
        if isinstance(layer, nn.BatchNorm):
            return self._fold(layer, given[0], call, args, kwargs)
        is_dropout = isinstance(layer, nn.Dropout) and layer.rate
        if is_dropout and not (layer.deterministic or kwargs.get("deterministic") or any(args[1:2])):
            raise OptisimError(f"cannot convert {name}: dropout must be switched off")
        if not isinstance(layer, LINEAR_LAYERS):
            if kind.__module__.startswith("flax.") and not isinstance(layer, TRANSPARENT):
                raise OptisimError(f"cannot convert {name}: {kind.__name__} has no non-negative form")
            return call(*args, **kwargs)
        _refuse_customised(layer)
        if not self._own(layer).keys() & {"kernel", "i"}:  # a recurrent cell's input layer is "i"
            raise OptisimError(f"cannot convert {name}: its kernel is not its own. {HOW_TO_TIE}")

        self.used.add(layer.path)
        self.layers.setdefault(name, self._weights(layer))
        if (pending := self.pending) and (pending.reaches is None or pending.reaches is given[0]):
            self.layers[name], pending.reaches = _fold_forward(pending, layer, self.layers[name]), given[0]
        output = call(*args, **kwargs)
        self.produced.append((output, name))
        return output

    def _weights(self, layer: Any) -> Signed:
        own = self._own(layer)
        if isinstance(layer, nn.SimpleCell):
            recurrent = own["h"]["kernel"] + layer.residual * np.eye(layer.features)
            return Signed(np.concatenate([own["i"]["kernel"], recurrent]), own["i"]["bias"], layer.features)
        mask = getattr(layer, "mask", None)
        kernel = own["kernel"] * (1 if mask is None else np.asarray(mask))
        return Signed(kernel, own.get("bias", np.zeros(layer.features)))

    def _fold(self, layer: Any, x: Array, call: Callable, args: Any, kwargs: Any) -> Any:
        name, own, statistics = layer_name(layer), self._own(layer), self._own(layer, "batch_stats")
        if not (layer.use_running_average or kwargs.get("use_running_average") or any(args[1:2])):
            raise OptisimError(f"cannot convert {name}: batch normalisation must use its running averages")
        if layer.axis not in (-1, x.ndim - 1) or layer.path in self.used:
            raise OptisimError(f"cannot convert {name}: batch normalisation must act once, over the last axis")
        self.used.add(layer.path)
        self.normalisations.append(name)
        scale = own.get("scale", 1) / np.sqrt(statistics["var"] + layer.epsilon)
        offset, output = own.get("bias", 0) - scale * statistics["mean"], call(*args, **kwargs)
        if before := next((source for value, source in self.produced if value is x), None):
            kernel, bias, _ = self.layers[before]
            self.layers[before] = Signed(kernel * scale, bias * scale + offset)
        else:
            self._refuse_unfolded()
            self.pending = _Pending(name, scale, offset)
        return output


def _refuse_customised(layer: nn.Module) -> None:
    """Only the kernel and bias are carried over, and a small change to their use would pass the check of outputs."""
    name, kind = layer_name(layer), type(layer)
    own_classes = takewhile(lambda base: base not in LINEAR_LAYERS, kind.__mro__)
    if any({"__call__", "param"} & vars(own).keys() for own in own_classes if not own.__module__.startswith("flax.")):
        raise OptisimError(f"cannot convert {name}: {kind.__name__} changes what its base layer computes")
    for hook, plain in PLAIN_HOOKS.items():
        if getattr(layer, hook, None) not in plain:
            raise OptisimError(f"cannot convert {name}: its own {hook} has no non-negative form")


def _fold_forward(norm: _Pending, layer: Any, weights: Signed) -> Signed:
    """Into the layer that reads the normalised features, which may have been pooled or flattened on the way."""
    repeats, rest = divmod(weights.kernel.shape[-2], len(norm.scale))
    is_window = isinstance(layer, nn.Conv) and np.prod(layer.kernel_size) > 1
    padded = is_window and layer.padding not in ("VALID", "CIRCULAR", 0)
    if rest or padded or weights.state_size:
        raise OptisimError(
            f"cannot convert {norm.name}: before a padded convolution or a recurrent cell, it cannot be folded in. "
            "Put it directly after a layer"
        )
    scale, offset = (np.tile(values, repeats)[:, None] for values in (norm.scale, norm.offset))
    return Signed(scale * weights.kernel, weights.bias + (offset * weights.kernel).reshape(-1, layer.features).sum(0))
