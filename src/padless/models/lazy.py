"""Tensors that hold the way to their values in place of the values, so that a model of any size takes no memory.

transformers and PEFT load, draw, convert and merge such weights as they do any others on the host. Only `read`
computes one, and of a weight that comes straight from a file it reads just the rows that are asked for.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._pytree import tree_map_only

from padless.models.devices import HOST

aten = torch.ops.aten
ALL_ROWS = slice(None)

_ALIASES = {aten.alias, aten.detach}
# What casts, converts or merges weights. Any other operator reads its arguments, and returns an ordinary tensor.
_DEFERRED = {aten._to_copy, aten._unsafe_view, aten.add, aten.bmm, aten.cat, aten.clone, aten.mm, aten.mul, aten.stack}
_RANDOM_FILLS = {aten.normal_, aten.uniform_}


@dataclass(frozen=True)
class _Call:
    """A value that is yet to be computed. So is each `_Call` among its arguments."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)
    takes_rows: bool = False  # Whether the function takes a slice, and computes only those rows.

    def compute(self, rows: slice = ALL_ROWS) -> Any:
        if self.takes_rows:
            return self.function(rows)
        if self.function is aten._to_copy.default:
            return self.function(self.arguments[0].compute(rows), **self.keywords)
        arguments, keywords = tree_map_only(_Call, _Call.compute, (self.arguments, self.keywords))
        return _rows_of(self.function(*arguments, **keywords), rows)


@dataclass
class _Storage:
    """What a lazy tensor shares with its views. An operator that works in place gives it another call."""

    call: _Call


View = Callable[[Tensor], Tensor]


class LazyTensor(Tensor):
    """Made by `from_rows`, `deferred` or `as_lazy`."""

    _storage: _Storage
    _views: tuple[View, ...]  # From the storage's value to this tensor's.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type["LazyTensor"], like: Tensor, storage: _Storage, views: tuple[View, ...] = ()) -> "LazyTensor":
        tensor = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=HOST)
        tensor._storage = storage
        tensor._views = views
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)}, {self.dtype})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        source = as_lazy(value)
        Tensor.data.__set__(self, source)  # type: ignore[attr-defined]  # The shape and the type.
        self._storage = source._storage
        self._views = source._views

    def _call(self) -> _Call:
        """Return the call of the value that it has now, whatever is later done to it in place."""
        call = self._storage.call
        for view in self._views:
            call = _Call(view, (call,))
        return call

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _types: object, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        first = arguments[0]
        if operator.overloadpacket in _ALIASES:
            return LazyTensor(first, first._storage, first._views)
        if operator.is_view:
            return _views_of(first, partial(_apply, operator, arguments[1:], keywords))
        is_in_place = operator._schema.arguments[0].is_write
        if is_in_place and isinstance(first, LazyTensor):
            return _change(first, operator, arguments[1:], keywords)
        stays_on_host = keywords.get("device") in (None, HOST)
        if operator.overloadpacket in _DEFERRED and stays_on_host and not operator._schema.is_mutable:
            return deferred(operator, *arguments, **{key: keywords[key] for key in keywords if key != "device"})
        arguments, keywords = tree_map_only(LazyTensor, read, (arguments, keywords))
        return operator(*arguments, **keywords)


def from_rows(read_rows: Callable[[slice], Tensor], like: Tensor) -> LazyTensor:
    """Return a tensor of the shape and type of `like`, whose values a function gives for any slice of rows."""
    return LazyTensor(like, _Storage(_Call(read_rows, takes_rows=True)))


def as_lazy(tensor: Tensor) -> LazyTensor:
    """Return a lazy tensor with these values, which nothing may change from now on."""
    return tensor if isinstance(tensor, LazyTensor) else from_rows(partial(_rows_of, tensor.detach()), tensor)


def deferred(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Return a function's tensor, or tuple of tensors, as lazy ones. It must also work on the meta device."""
    meta_arguments, meta_keywords = tree_map_only(Tensor, on_meta, (arguments, keywords))
    like = function(*meta_arguments, **meta_keywords)
    call = _Call(function, *tree_map_only(Tensor, _present_value, (arguments, keywords)))
    if isinstance(like, Tensor):
        return LazyTensor(like, _Storage(call))
    return tuple(LazyTensor(part, _Storage(_Call(_item, (call, index)))) for index, part in enumerate(like))


@torch.no_grad()
def read(tensor: Tensor, rows: slice = ALL_ROWS) -> Tensor:
    """Return these rows of any tensor as an ordinary one. It may share its memory, so it must not be changed."""
    return tensor._call().compute(rows) if isinstance(tensor, LazyTensor) else _rows_of(tensor.detach(), rows)


@torch.no_grad()
def read_into(target: Tensor, tensor: Tensor, rows: slice) -> None:
    """Fill `target` with these rows. Copying does any last cast, so that no second tensor of that type is made."""
    call = as_lazy(tensor)._call()
    if call.function is aten._to_copy.default and tensor.dtype == target.dtype:
        call = call.arguments[0]
    target.copy_(call.compute(rows))


def on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


@contextmanager
def lazy_weights() -> Iterator[None]:
    """Make every weight lazy that a module is given inside the block."""

    def make_lazy(_module: nn.Module, _name: str, weight: nn.Parameter) -> nn.Parameter:
        if isinstance(weight, LazyTensor) or weight.is_meta:
            return weight
        return nn.Parameter(as_lazy(weight), weight.requires_grad)

    with register_module_parameter_registration_hook(make_lazy):  # type: ignore[arg-type]
        yield


def replace_weights(model: nn.Module, new_value: Callable[[Tensor], Tensor]) -> None:
    """Give the model `new_value` of each of its weights. Those that were tied stay so."""
    new = {weight: nn.Parameter(new_value(weight.detach()), weight.requires_grad) for weight in model.parameters()}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module.register_parameter(name, new[weight])


def read_buffers(model: nn.Module) -> None:
    """Make the buffers ordinary tensors. They are small, and every rank holds them whole."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if isinstance(buffer, LazyTensor):
                module._buffers[name] = read(buffer).clone()


def _rows_of(tensor: Any, rows: slice) -> Any:
    return tensor if rows == ALL_ROWS else tensor[rows]  # A scalar has no rows.


def _item(results: Any, index: int) -> Tensor:
    return results[index]


def _apply(operator: Callable[..., Any], others: tuple[Any, ...], keywords: dict[str, Any], tensor: Tensor) -> Any:
    return operator(tensor, *others, **keywords)


def _present_value(tensor: Tensor) -> _Call | Tensor:
    return tensor._call() if isinstance(tensor, LazyTensor) else tensor.detach().clone()


def _views_of(tensor: LazyTensor, view: Callable[[Tensor], Any]) -> LazyTensor | list[LazyTensor]:
    like = view(on_meta(tensor))
    if isinstance(like, Tensor):
        return LazyTensor(like, tensor._storage, (*tensor._views, view))
    return [
        LazyTensor(part, tensor._storage, (*tensor._views, view, partial(_item, index=index)))
        for index, part in enumerate(like)
    ]


def _change(tensor: LazyTensor, operator: Any, others: tuple[Any, ...], keywords: dict[str, Any]) -> LazyTensor:
    """Note an operator that works in place. One that draws moves its generator now, as far as it would have."""
    if torch.Tag.inplace_view in operator.tags:
        raise NotImplementedError(f"{operator} would change the shape of a weight that has not been read")
    views = tensor._views
    before = tensor._storage.call
    new_values = partial(torch.empty_strided, tensor.shape, tensor.stride(), dtype=tensor.dtype)
    others, keywords = tree_map_only(Tensor, _present_value, (others, keywords))
    generator_state = None
    if torch.Tag.nondeterministic_seeded in operator.tags:
        generator_state = (keywords.get("generator") or torch.default_generator).get_state()
        operator(new_values(), *others, **keywords)
    if operator.overloadpacket in _RANDOM_FILLS and not views:
        before = _Call(new_values)

    def changed(whole: Tensor, *others: Any, **keywords: Any) -> Tensor:
        part = whole = whole.clone()
        for view in views:
            part = view(part)
        if generator_state is not None:
            keywords["generator"] = torch.Generator().set_state(generator_state)
        operator(part, *others, **keywords)
        return whole

    tensor._storage.call = _Call(changed, (before, *others), keywords)
    return tensor
